"""`pytest --idem-twice`, in real pytest runs of plugin_suite.py."""

import re
import subprocess
import sys

import pytest

from flask_idem.testing.send import HEADER_ON_FORM
from flask_idem.testing.timing import Timing
from flask_idem.testing.verdicts import Heading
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


def test_the_summary_lists_each_route_under_its_verdict(summary):
    suite = "as in tests/testing/plugin_suite.py::test"
    assert {"POST /pay x2", "POST /form x6", "POST /login x1"} < {*summary[Heading.REPLAYED]}
    assert "POST /enclosed x2" in summary[Heading.REPLAYED]
    assert summary[Heading.WROTE_AGAIN] == [
        f"POST /{name} x1: table payment; the view {what}, {suite}_repeated_writes"
        for name, what in [
            ("counted", "ran again; 401, then 401"),
            ("logged", "did not run again; 200, then 200"),
        ]
    ]
    assert summary[Heading.UNGUARDED] == ["POST /bare x1", "POST /hook x1: exempt"]
    (unkeyed,) = summary[Heading.UNKEYED]
    assert unkeyed.startswith("POST /list x1: its key belongs in the operationId field")
    assert summary[Heading.REFUSED] == [
        "POST /forbidden x1: 403 before the guard",
        "POST /refused x1: 400 by the view",
        "POST /undone x1: 402 by the view",
    ]
    assert summary[Heading.REFUSED_BEFORE_GUARD] == [
        f"POST /revoke x1: 200, then 401, {suite}_revoked_credentials"
    ]
    (broken,) = summary[Heading.OTHER]
    assert broken.startswith("POST /broken x1: raised ZeroDivisionError")


def test_the_summary_says_when_writes_committed(summary):
    assert {"POST /pay", "POST /early", "POST /enclosed"} < {*summary[Timing.BEFORE_RESPONSE]}
    assert "POST /late" in summary[Timing.WITH_RESPONSE]
    assert "POST /early" not in summary[Timing.WITH_RESPONSE]


def test_the_summary_lists_guarded_routes_that_were_never_reached(summary):
    routes = summary["Guarded, but no test got as far as the view"]
    assert "PUT /pay" in routes
    posts = [route for route in routes if route.startswith("POST")]
    assert posts == ["POST /forbidden", "POST /forgotten", "POST /list"]


def test_the_summary_points_out_a_header_key_on_a_form(summary):
    assert summary[HEADER_ON_FORM] == ["POST /button", "POST /form", "POST /html", "POST /login"]


def test_a_table_can_be_ignored():
    test = "tests/testing/plugin_suite.py::test_repeated_writes"
    summary = summary_of(run_pytest(test, "--idem-twice", "--idem-ignore-table=payment"))
    assert Heading.WROTE_AGAIN not in summary
    assert summary[Heading.REPLAYED] == ["POST /logged x1"]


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
