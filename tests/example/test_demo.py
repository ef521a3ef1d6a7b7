"""`python -m example_app`, run as a visitor runs it."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import requests

import example_app
from tests.example.callers import hidden_fields
from tests.support.servers import free_port, wait_until

PACKAGE = Path(example_app.__file__).parent


@pytest.fixture
def demo(tmp_path):
    """Runs a copy of the example, so that its default databases land in a temporary directory."""
    shutil.copytree(PACKAGE, tmp_path / PACKAGE.name)
    environment = {"PATH": os.environ["PATH"], "PYTHONPATH": str(PACKAGE.parent)}
    stdout, stderr = tmp_path / "stdout", tmp_path / "stderr"

    @contextmanager
    def running(port):
        with stdout.open("w") as out, stderr.open("w") as err:
            process = subprocess.Popen(
                [sys.executable, "-m", "example_app", f"--port={port}"],
                cwd=tmp_path,
                env=environment,
                stdout=out,
                stderr=err,
                # A shell's background jobs ignore Ctrl-C, and so would their children.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )
        try:
            wait_until(lambda: "Ctrl-C" in stdout.read_text() or process.poll() is not None, 120)
            assert process.poll() is None, stderr.read_text()
            yield stdout.read_text()
            process.send_signal(signal.SIGINT)
            assert process.wait(30) == 0
            warning, given_up = stderr.read_text().splitlines()
            assert "has no answer yet" in warning
            assert "has become the case" in given_up
        finally:
            process.kill()
            process.wait()

    return running


def assert_tour(output):
    new, replay, mismatch, duplicate, first_copy, *rest = output.split("\n\n")
    abandoned, _, finished, webhook, balance = rest[:5]
    assert re.search(r'201\n.*"balance": 5000', new)
    assert "201  Idempotent-Replayed: true" in replay
    assert replay.splitlines()[-1] == new.splitlines()[-1]
    assert re.search(r"422\n.*IDEMPOTENCY_KEY_REUSED", mismatch)
    assert re.search(r"409  Retry-After: 1\n.*IDEMPOTENCY_KEY_IN_PROGRESS", duplicate)
    assert re.search(r'201\n.*"status": "paid"', first_copy)
    assert "503  Retry-After: 1" in abandoned
    assert re.search(r'"status": "paid".*"state": "completed"', finished)
    assert webhook.count('"type": "payout.paid"') == 1
    assert '"balance": 3000' in balance
    assert re.search(r'(?s)502  Retry-After: 1.*201\n.*"balance": 50}', "".join(rest[5:]))


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
def test_the_demo_runs_twice_and_steps_aside_from_a_taken_port(demo):
    port = free_port()
    with demo(port) as output:
        assert_tour(output)
        assert f"Playground: http://127.0.0.1:{port}/#" in output
        assert_the_curl_line_moves_money_once(output)
        assert_the_console_finds_what_was_printed(output)
        overview = requests.get(re.search(r"Console: +(\S+)", output)[1], timeout=30).text
        assert "outcome unknown" in overview
        assert "failed task" in overview
        browser = requests.Session()
        form = browser.get(re.search(r"Checkout: +(\S+)", output)[1], timeout=30).text

    with socket.create_server(("127.0.0.1", port)), demo(port) as output:
        assert_tour(output)
        assert f":{port}/" not in output
        playground = re.search(r"Playground: (\S+)", output)[1]
        assert "Try to pay twice" in requests.get(playground, timeout=30).text
        assert_the_form_still_works(browser, form, playground.partition("/#")[0])


def assert_the_console_finds_what_was_printed(output):
    search, browser = re.search(r"Console: +(\S+)", output)[1] + "search", requests.Session()
    caller = re.search(r"Caller: +(\S+)", output)[1]
    routes = []
    for key in dict.fromkeys(re.findall(r"(?m)^ *Key: +(\S+)", output)):
        fields = hidden_fields(browser.get(search, timeout=30).text)
        found = browser.post(search, fields | {"caller": caller, "key": key}, timeout=30).text
        routes.append(re.search(r"POST /operator/players/\S+?/(\w+)", found)[1])
    assert routes == ["deposits", "payouts", "payouts", "cashback"]


def assert_the_form_still_works(browser, form, site):
    fields = hidden_fields(form) | {"email": "ann@example.com", "quantity": 1}
    action = re.search(r'action="(.*?)"', form)[1]
    assert "Thank you" in browser.post(site + action, fields, timeout=30).text


def assert_the_curl_line_moves_money_once(output):
    line = re.search(r"^curl .*", output, re.MULTILINE)[0]
    first, second = (subprocess.check_output(line, shell=True, text=True) for _ in range(2))
    assert "Idempotent-Replayed" not in first
    assert "Idempotent-Replayed: true" in second
    assert '"balance":3100' in first
    assert '"balance":3100' in second
