"""Importing flask_idem changes nothing, and only `patches/` listens to every session or engine."""

import re
import subprocess
import sys

from tests.support.servers import PROJECT

IMPORTING = """
import flask, flask_sqlalchemy, sqlalchemy as sa
from sqlalchemy.orm import Session

def state():
    session, engine = Session(), sa.create_engine("sqlite://")
    dispatches = session.dispatch, engine.dispatch, engine.dialect.dispatch, engine.pool.dispatch
    classes = flask.Flask, sa.Pool, sa.Engine, Session
    listeners = [len(event) for each in dispatches for event in each._event_descriptors]
    return listeners, [dict(vars(each)) for each in classes]

before = state()
from flask_idem import *
assert state() == before
"""


def test_no_listener_is_added_at_import():
    subprocess.run([sys.executable, "-c", IMPORTING], check=True, timeout=60)


def test_the_listeners_of_the_whole_process_are_in_one_file():
    package, listens = PROJECT / "flask_idem", re.compile(r"listen(s_for)?\((sa\.)?[A-Z]")
    found = {path for path in package.rglob("*.py") if listens.search(path.read_text())}
    found -= {*package.glob("testing/*.py")}
    assert found == {package / "patches" / "sqlalchemy.py"}
