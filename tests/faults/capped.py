"""One request, served by a fresh process that has only so much memory and processor time."""

import multiprocessing
import re
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from tempfile import NamedTemporaryFile

from flask import request
from werkzeug.test import create_environ, run_wsgi_app

from tests.support.bank import KEY, Bank

JSON = "application/json"
MIB = 2**20
_SPARE_ADDRESS_SPACE = 2048 * MIB
_PROCESSOR_SECONDS = 60

_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload([__name__, "sqlalchemy.dialects.sqlite"])


@dataclass
class Served:
    status: int
    #: How far the request raised the peak of resident memory.
    growth: int
    seconds: float
    bytes_read: int


def parse():
    request.get_json(silent=True)
    return {}


def serve(body, content_type=JSON, *, view=parse, guard=None, config=(), times=1, **environ):
    """`guard` holds the options of `@idempotent`. With none, the view is unprotected."""
    with NamedTemporaryFile() as file, ProcessPoolExecutor(1, _processes) as process:
        file.write(body)
        file.flush()
        sent = {"CONTENT_TYPE": content_type, "CONTENT_LENGTH": str(len(body))} | environ
        return process.submit(_serve, file.name, sent, view, guard, dict(config), times).result()


def _serve(path, environ, view, guard, config, times):
    bank = Bank("sqlite://", **config)
    if guard is None:
        bank.plain_route("/warm")(parse), bank.plain_route("/pay")(view)
    else:
        bank.route("/warm")(parse), bank.route("/pay", **guard)(view)
    _post(bank, "/warm", BytesIO(b"{}"), {"CONTENT_LENGTH": "2"})

    resource.setrlimit(resource.RLIMIT_AS, (_memory("VmSize") + _SPARE_ADDRESS_SPACE,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (_PROCESSOR_SECONDS,) * 2)
    before = _memory("VmHWM")
    for _ in range(times):
        with open(path, "rb", buffering=0) as stream:
            started = time.process_time()
            status = _post(bank, "/pay", stream, {"HTTP_IDEMPOTENCY_KEY": KEY} | environ)
            seconds, bytes_read = time.process_time() - started, stream.tell()
    return Served(status, _memory("VmHWM") - before, seconds, bytes_read)


def _post(bank, path, stream, environ):
    usual = create_environ(
        path, method="POST", content_type=JSON, headers={"Caller": "ann", "Idempotency-Key": "warm"}
    )
    chunks, status, _ = run_wsgi_app(bank.app, usual | {"wsgi.input": stream} | environ)
    for _ in chunks:
        pass
    return int(status[:3])


def _memory(measure):
    return int(re.search(rf"{measure}:\s+(\d+) kB", Path("/proc/self/status").read_text())[1]) << 10
