"""`pytest --idem-twice`, in real pytest runs of plugin_suite.py."""

import re
import subprocess
import sys

import pytest

from tests.support.servers import PROJECT


def run_pytest(*arguments):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments]
    return subprocess.run(command, cwd=PROJECT, capture_output=True, text=True, timeout=300)


def summary_of(run):
    """Each heading's first words, and its lines."""
    assert run.returncode == 0, run.stdout + run.stderr
    text = run.stdout.partition("= idem-twice =")[2]
    return {
        re.split("[:,.]", heading)[0]: [line.strip() for line in lines.splitlines()]
        for heading, lines in re.findall(r"^(\S.*)\n((?:  .*\n)+)", text, re.M)
    }


@pytest.fixture(scope="module")
def summary():
    return summary_of(run_pytest("tests/plugin_suite.py", "--idem-twice"))


def test_the_summary_lists_each_route_under_its_verdict(summary):
    suite = "as in tests/plugin_suite.py::test"
    assert {"POST /pay x2", "POST /form x6", "POST /login x1"} < {*summary["Replayed cleanly"]}
    assert "POST /enclosed x2" in summary["Replayed cleanly"]
    assert summary["Wrote again"] == [
        f"POST /counted x1: to payment, in a second run: 401, then 401, {suite}_repeated_writes",
        f"POST /logged x1: to payment, outside the guard: 200, then 200, {suite}_repeated_writes",
    ]
    assert summary["Not protected"] == ["POST /bare x1", "POST /hook x1"]
    assert summary["Refused twice"] == [
        "POST /refused x1: 400 by the view",
        "POST /undone x1: 402 by the view",
    ]
    assert summary["The retry was turned away"] == [
        f"POST /revoke x1: 200, then 401, {suite}_revoked_credentials"
    ]
    (broken,) = summary["Not replayed"]
    assert broken.startswith("POST /broken x1: raised ZeroDivisionError")


def test_the_summary_says_which_mode_fits(summary):
    assert "POST /pay" in summary["atomic=True fits"]
    assert "POST /notify" not in summary["atomic=True fits"]
    (notify,) = summary["Keep its commits real"]
    assert notify.startswith("POST /notify: puts on a queue (plugin_suite.py:")


def test_xdist_gives_the_same_summary(summary):
    assert summary_of(run_pytest("tests/plugin_suite.py", "--idem-twice", "-n", "2")) == summary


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
