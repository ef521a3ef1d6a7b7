"""`pytest --idem-twice`, in real pytest runs of plugin_suite.py."""

import re
import subprocess
import sys

import pytest

from flask_idem.testing.send import HEADER_ON_FORM, Timing
from flask_idem.testing.summary import Heading
from tests.support.plain_db import PLAIN_SESSIONS
from tests.support.servers import PROJECT


def run_pytest(*arguments):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments]
    return subprocess.run(command, cwd=PROJECT, capture_output=True, text=True, timeout=300)


def summary_of(run):
    """Return the lines under each heading."""
    assert run.returncode == 0, run.stdout + run.stderr
    text = run.stdout.partition("= idem-twice =")[2]
    return {
        heading.partition(":")[0]: [line.strip() for line in lines.splitlines()]
        for heading, lines in re.findall(r"^(\S.*)\n((?:  .*\n)+)", text, re.M)
    }


@pytest.fixture(scope="module", params=["db", *PLAIN_SESSIONS])
def summary(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SUITE_SESSIONS", request.param)
        return summary_of(run_pytest("tests/testing/plugin_suite.py", "--idem-twice"))


def without_tests(lines):
    return [line.partition(", as in")[0].partition(": as in")[0] for line in lines]


def test_the_summary_lists_each_route_under_its_verdict(summary):
    suite = "as in tests/testing/plugin_suite.py::test"
    assert {"POST /pay x2", "POST /login x1", "POST /enclosed x2"} < {*summary[Heading.REPLAYED]}
    assert summary[Heading.WROTE_AGAIN] == [
        f"POST /{name} x1: {what}; wrote to payment, {suite}_repeated_writes"
        for name, what in [
            ("counted", "401 (refused), then 401 (refused)"),
            ("logged", "200 (completed), then 200 (replayed)"),
        ]
    ]
    assert summary[Heading.UNGUARDED] == ["POST /bare x1", "POST /hook x1: exempt"]
    assert {
        "POST /forbidden x1: 403 (before the guard)",
        "POST /refused x1: 400 (refused)",
        "POST /undone x1: 402 (refused)",
    } < {*summary[Heading.REFUSED]}
    assert without_tests(summary[Heading.NOT_REPLAYED]) == [
        "POST /answered x1: 200 (before the guard), then 200 (before the guard)"
    ]


def test_a_replay_with_no_visible_write_is_not_vouched_for(summary):
    assert {"POST /form x6", "POST /wallet x2"} < {*without_tests(summary[Heading.NO_WRITE_SEEN])}


def test_a_replaced_commit_proves_nothing(summary):
    assert {"POST /flush", "POST /savepoint"} <= {*summary[Timing.NOT_KNOWN]}
    assert summary[Timing.WITH_RESPONSE] == ["POST /late"]


def test_each_send_starts_clean_under_a_pushed_context(summary):
    assert "POST /abandoned x7: 400 (refused)" in summary[Heading.REFUSED]


def test_a_changed_answer_counts_before_a_write(summary):
    assert without_tests(summary[Heading.CHANGED]) == [
        "POST /body x1: 400 (refused), then 400 (refused) with another body",
        "POST /body x1: 400 (refused), then 400 (refused) with another body; wrote to payment",
        "POST /revoke x1: 200 (completed), then 401 (before the guard)",
        "POST /status x1: 400 (refused), then 404 (refused); wrote to payment",
    ]


def test_requests_that_were_not_sent_twice_are_counted(summary):
    broken, dispatched, unkeyed = without_tests(summary[Heading.NOT_TWICE])
    assert broken == "POST /broken x1: raised ZeroDivisionError"
    assert dispatched == "POST /dispatched x1: it did not come through a test client"
    assert unkeyed.startswith("POST /list x1: no key could be put in the operationId field")


def test_the_summary_says_when_writes_committed(summary):
    assert {"POST /pay", "POST /early", "POST /enclosed"} < {*summary[Timing.BEFORE_RESPONSE]}
    assert "POST /late" in summary[Timing.WITH_RESPONSE]
    assert "POST /early" not in summary[Timing.WITH_RESPONSE]


def test_routes_that_were_never_reached_are_counted_and_listed_only_if_verbose():
    test = "tests/testing/plugin_suite.py::test_routes_that_are_not_reached"
    heading = "Guarded, but no test was seen to reach the view"
    brief = run_pytest(test, "--idem-twice")
    assert f"{heading}: 2\n" in brief.stdout
    assert "/forgotten" not in brief.stdout
    listed = summary_of(run_pytest(test, "--idem-twice", "-vv"))  # One undoes our -q.
    assert listed[heading] == ["POST /forbidden", "POST /forgotten"]


def test_the_summary_points_out_a_header_key_on_a_form(summary):
    assert summary[HEADER_ON_FORM] == ["POST /button", "POST /form", "POST /html", "POST /login"]


def test_a_table_can_be_ignored():
    test = "tests/testing/plugin_suite.py::test_repeated_writes"
    summary = summary_of(run_pytest(test, "--idem-twice", "--idem-ignore-table=payment"))
    assert Heading.WROTE_AGAIN not in summary
    assert without_tests(summary[Heading.NO_WRITE_SEEN]) == ["POST /logged x1"]


def test_xdist_gives_the_same_summary(summary):
    assert (
        summary_of(run_pytest("tests/testing/plugin_suite.py", "--idem-twice", "-n", "2"))
        == summary
    )


def test_without_the_flag_nothing_is_loaded_or_patched(tmp_path):
    (tmp_path / "test_inert.py").write_text(
        "import sys\n"
        "def test_inert():\n"
        "    assert 'sqlalchemy' not in sys.modules\n"
        "    ours = [name for name in sys.modules if name.startswith('flask_idem.testing.')]\n"
        "    assert set(ours) <= {'flask_idem.testing.plugin'}\n"
        "    import flask\n"
        "    assert flask.Flask.__call__.__module__ == 'flask.app'\n"
    )
    run = run_pytest(str(tmp_path))
    assert run.returncode == 0, run.stdout
    assert "idem-twice" not in run.stdout
