"""One payment meets a fault and is retried after the lease, with gunicorn and PostgreSQL.

With `commit=True` the view has no commit, and the fault comes after its write. DBOS has no lease:
the fault is in the workflow, around its step, and a restarted worker recovers what is pending.
"""

import os
import signal
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial, wraps

import requests
from flask import request

from benchmarks import guards, peer_guards
from benchmarks.client import JSON, expect, payment
from benchmarks.dbos_guard import dbos
from benchmarks.ledger import count_entries, create_app, pay
from benchmarks.report import print_table
from tests.support.databases import PostgreSQL
from tests.support.servers import Gunicorn, wait_until

AT_ONCE = 2
LEASE_SECONDS = 1.5
RETRY_AFTER_SECONDS = 1.5 * LEASE_SECONDS
SLOW_VIEW_SECONDS = 2.5 * LEASE_SECONDS

idemkit = partial(peer_guards.idemkit, lease_ttl_seconds=LEASE_SECONDS)
justonce = partial(peer_guards.justonce, ttl_seconds=LEASE_SECONDS)
GUARDS = {
    **guards.OURS,
    "idemkit": idemkit,
    "idemkit, storing 500s": partial(idemkit, cacheable_status={201, 500}),
    "justonce": justonce,
    "justonce, `retry_on_failure=False`": partial(justonce, retry_on_failure=False),
}
DBOS = "DBOS"

KILL, EXCEPTION, SLOW = "killed after the commit", "exception after the commit", "slow view"
FIRST_STATUS = {KILL: None, EXCEPTION: 500, SLOW: 201}


def meet_fault(write):
    fault = request.headers.get("X-Fault")  # only the first attempt asks for one
    if fault == SLOW:
        print("slow view started", flush=True)
        time.sleep(SLOW_VIEW_SECONDS)
    answer = write()
    if fault == KILL:
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == EXCEPTION:
        raise RuntimeError(EXCEPTION)
    return answer


def faulty_app(url, name):
    if name == DBOS:
        return create_app(url, partial(dbos, around_step=meet_fault), [pay])

    @wraps(pay)
    def faulty_pay():
        return meet_fault(guards.paying_view(name))

    return create_app(url, GUARDS[name], [faulty_pay], IDEMPOTENCY_LEASE_SECONDS=LEASE_SECONDS)


def run(quick):
    print(f"Every lease is {LEASE_SECONDS} s, and the slow view takes {SLOW_VIEW_SECONDS} s.\n")
    with PostgreSQL(durable=True) as database, ThreadPoolExecutor(AT_ONCE) as pool:
        print_table(list(pool.map(partial(try_guard, database), [DBOS, *GUARDS])))


def try_guard(database, name):
    url = database.url(database.create_database())
    create_app(url, guards.unprotected)  # or DBOS's workers would race to make the ledger
    app = f"{__name__}:faulty_app({url!r}, {name!r})"
    with Gunicorn(app, workers=4, preload=name != DBOS) as server, ThreadPoolExecutor() as pool:
        results = pool.map(partial(retry_through, server, url), FIRST_STATUS)
        return row(name, dict(zip(FIRST_STATUS, results, strict=True)))


def retry_through(server, url, fault):
    """Return the number of ledger rows, and the status that the retrying caller ends with."""
    key = uuid.uuid4().hex
    with ThreadPoolExecutor() as pool:
        first = pool.submit(post, server, key, fault)
        wait_until(lambda: "slow view started" in server.log() if fault == SLOW else first.done())
        time.sleep(RETRY_AFTER_SECONDS)
        expect("the first attempt still running", first.running(), fault == SLOW)
        status = post(server, key)
        expect(f"the first status ({fault})", first.result(), FIRST_STATUS[fault])
    if status == 409:  # "in progress": ask again, now that the first attempt is over
        status = post(server, key)
    return count_entries(url, caller=key), status


def post(server, key, fault=None):
    """Return the status, or None if the connection was lost."""
    headers = {"Idempotency-Key": key, "X-Caller": key, "X-Fault": fault, "Content-Type": JSON}
    with suppress(requests.ConnectionError):
        url = f"{server.url}/pay"
        return requests.post(url, payment(key), headers=headers, timeout=30).status_code


def row(name, results):
    cells = {
        fault.capitalize(): f"{rows} row{'s' * (rows != 1)}, retry gets {status}"
        for fault, (rows, status) in results.items()
    }
    return {"Guard": name} | cells
