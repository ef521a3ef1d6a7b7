"""Runs a guarded request in a forked process, which sends itself SIGKILL at a chosen moment."""

import gc
import json
import os
import signal
import sys
import threading
import traceback
from collections import Counter
from dataclasses import dataclass

from tests.fuzz.prepared import find_prepared
from tests.support.processes import wait_until

DRIVERS = ("sqlite3", "psycopg", "pg8000", "pymysql", "MySQLdb", "flask_idem.database.libpq")
#: On psycopg a record and its COMMIT can go together.
COMMITS = {"commit", "run_and_commit", "tpc_prepare", "tpc_commit"}
#: psycopg sends through `wait`, also for a statement that uses no cursor.
STATEMENTS = {"execute", "executemany", "executescript", "query", "begin", "rollback", "wait"}
DEADLINE_SECONDS = 60


@dataclass(frozen=True)
class Kill:
    """The `number`-th moment of a kind, counted from 1. These are the kinds.

    "move": a move has ended.
    "commit": the driver is about to commit, or has just done so.
    "statement": the driver is about to send something else, or has just done so.
    "guard": one of the library's functions is called.
    "write": a call of the driver has returned, and a write of the view is committed or prepared.
    """

    kind: str
    number: int = 1


class Killer:
    """Counts the moments of a request as they pass, and kills the process at the chosen one."""

    def __init__(self, stage, kill):
        self._stage, self._kill = stage, kill
        self.moments = Counter()

    def arm(self):
        self._stage.after_move = lambda: self._reach("move")
        threading.setprofile(self._on_event)
        sys.setprofile(self._on_event)

    def _on_event(self, frame, event, function):
        if event in ("call", "return"):
            name, module = frame.f_code.co_name, frame.f_globals.get("__name__", "")
            if event == "call" and module.startswith("flask_idem") and _is_main_thread():
                self._reach("guard")
        else:
            name, module = function.__name__, type(getattr(function, "__self__", None)).__module__
        is_driver = (name in COMMITS or name in STATEMENTS) and module.startswith(DRIVERS)
        if is_driver and not _is_onlooker(frame):
            self._reach("commit" if name in COMMITS else "statement")
            if self._kill == Kill("write") and event.endswith("return") and self._has_written():
                self._reach("write")

    def _has_written(self):
        return self._stage.marks() or find_prepared(self._stage)

    def _reach(self, kind):
        self.moments[kind] += 1
        if Kill(kind, self.moments[kind]) == self._kill:
            os.kill(os.getpid(), signal.SIGKILL)


def _is_main_thread():
    return threading.current_thread() is threading.main_thread()


def _is_onlooker(frame):
    while frame and frame.f_globals.get("__name__", "").startswith(DRIVERS):
        frame = frame.f_back
    return frame is not None and frame.f_globals.get("__name__") == "tests.fuzz.onlooker"


def send_in_child(stage, kill=None):
    """Return None if the child was killed, and otherwise how many moments of each kind it had."""
    sessions = _postgresql_sessions(stage)
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        _be_the_child(stage, kill, writing)
    os.close(writing)
    with open(reading) as pipe:
        report = pipe.read()
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL), f"The child failed or hung, with {status}. {report}"
    # A pipeline that the child has sent can still commit after its death.
    wait_until(lambda: _postgresql_sessions(stage) <= sessions)
    return json.loads(report) if status == 0 else None


def _postgresql_sessions(stage):
    if stage.bank.engine.name != "postgresql":
        return set()
    query = "SELECT pid FROM pg_stat_activity WHERE datname = current_database()"
    return set(stage.onlooker.values(query))


def _be_the_child(stage, kill, pipe):
    """Send the request and exit. Returning would run the parent's tests and stop its servers."""
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(DEADLINE_SECONDS)
        # The parent's connections must be neither used nor closed, so nothing may collect them.
        gc.disable()
        _inherited = [vars(stage).copy(), *(engine.pool for engine in stage.engines)]
        for engine in stage.engines:
            engine.dispose(close=False)
        stage.connect_onlookers()
        killer = Killer(stage, kill)
        killer.arm()
        stage.send()
        os.write(pipe, json.dumps(killer.moments).encode())
        os._exit(0)
    except BaseException:
        os.write(pipe, traceback.format_exc().encode())
    finally:
        os._exit(1)
