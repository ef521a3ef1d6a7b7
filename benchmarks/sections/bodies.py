"""Request bodies of growing size, on PostgreSQL. The view reads the whole body."""

import json
import os
from io import BytesIO
from itertools import product

from flask import request
from werkzeug.datastructures import FileStorage
from werkzeug.test import encode_multipart

from benchmarks.client import JSON, Client
from benchmarks.guards import BASELINE, DEFAULT, decorator, unprotected
from benchmarks.ledger import add_entry, create_app, describe, session
from benchmarks.report import against_baseline, ms, print_table
from benchmarks.timing import time_clients
from tests.support.databases import PostgreSQL

SIZES = {"200 B": 200, "100 KB": 100_000, "1 MB": 1_000_000, "10 MB": 10_000_000}


def json_body(size):
    def line(number):
        return {"sku": f"item-{number:07}", "price": 12.5, "quantity": 3, "gift": False}

    count = size // len(json.dumps([line(0)]))
    return json.dumps([line(number) for number in range(count)]).encode(), JSON


def binary_body(size):
    return os.urandom(size), "application/octet-stream"


def multipart_body(size):
    boundary, body = encode_multipart({"file": FileStorage(BytesIO(os.urandom(size)), "scan.bin")})
    return body, f"multipart/form-data; boundary={boundary}"


KINDS = {"JSON": json_body, "binary": binary_body, "multipart": multipart_body}


def receive():
    if request.is_json:
        content = request.json
    else:
        content = request.files["file"].read() if request.files else request.get_data()
    if not content:
        raise ValueError("The body did not reach the view.")
    receipt = describe(add_entry(len(content)))
    session().commit()
    return receipt, 201


def run(quick):
    with PostgreSQL(durable=True) as server:
        url = server.url(server.create_database())
        guards = {BASELINE: unprotected, DEFAULT: decorator}
        apps = {name: create_app(url, guard, [receive]) for name, guard in guards.items()}
        times = {}
        for label, size in SIZES.items():
            clients = {
                (kind, label, name): client(apps[name], *KINDS[kind](size))
                for kind, name in product(KINDS, apps)
            }
            print(f"At {label}.", end=" ")
            # Big bodies need longer for enough samples, and are too slow to send in blocks.
            seconds, block = (8, 1) if size > 1_000_000 else (3, 5)
            times |= time_clients(clients, 0 if quick else seconds, block)
    print_table([row for kind in KINDS for row in rows(kind, times)])


def client(app, body, content_type):
    return Client(app, receive, lambda key: body, content_type)


def rows(kind, times):
    for label in SIZES:
        baseline, found = times[kind, label, BASELINE], times[kind, label, DEFAULT]
        row = {"Body": kind, "Size": label, "Unprotected": ms(baseline.first)}
        yield row | against_baseline(found, baseline)
