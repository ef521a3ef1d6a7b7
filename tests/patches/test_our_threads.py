"""Our threads carry nothing of the request that started them."""

import subprocess
import sys

import pytest

REPORTING_TO_SENTRY = """
import json, sys
import sentry_sdk
from sentry_sdk.transport import Transport
from tests.support.bank import Bank
from tests.support.processes import wait_until

events = []

class Kept(Transport):
    def capture_envelope(self, envelope):
        events.extend(filter(None, [envelope.get_event()]))

sentry_sdk.init("http://key@127.0.0.1/1", transport=Kept)
bank = Bank(sys.argv[1], IDEMPOTENCY_POLL_SECONDS=0.01)
fail = bank.task(lambda: 1 / 0, name="fail")
bank.route()(lambda: fail.defer() or bank.pay())
bank.post(json={"iban": "-".join(["DE02", "of", "ann"])})
wait_until(lambda: events, 20)
print(json.dumps(events, default=str))
"""

#: Free-threaded Python gives each thread a copy of its starter's context.
INHERITING_CONTEXTS = """
import contextvars, sys, threading
from flask import has_request_context
from tests.support.bank import Bank
from tests.support.processes import wait_until

start, seen = threading.Thread.start, {}

def start_with_context(thread):
    context, run = contextvars.copy_context(), thread.run
    seen[thread.name] = seen.get(thread.name) or context.run(has_request_context)
    thread.run = lambda: context.run(run)
    start(thread)

threading.Thread.start = start_with_context
bank = Bank(sys.argv[1], IDEMPOTENCY_POLL_SECONDS=0.01)
credit = bank.task(lambda: bank.add(1) and None, name="credit")
bank.route()(lambda: credit.defer() or bank.pay())
bank.post()
wait_until(lambda: len(bank.amounts()) == 2, 20)
print(*sorted(name for name, has_request in seen.items() if not has_request))
assert not any(seen.values()), seen
"""


def run(program, url):
    ended = subprocess.run([sys.executable, "-c", program, url], capture_output=True, timeout=60)
    assert ended.returncode == 0, ended.stderr.decode()
    return ended.stdout.decode()


@pytest.mark.databases("postgresql")
def test_sentry_reports_a_failed_task_without_any_request(database_url):
    report = run(REPORTING_TO_SENTRY, database_url)
    assert "ZeroDivisionError" in report
    assert "DE02-of-ann" not in report


@pytest.mark.databases("postgresql")
def test_no_thread_inherits_a_request(database_url):
    names = {"APScheduler", "flask_idem.connect", "flask_idem.job", "flask_idem.watchdog"}
    assert set(run(INHERITING_CONTEXTS, database_url).split()) == names
