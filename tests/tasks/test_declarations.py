"""A waiting task runs the function that was declared for its name, in its app."""

import runpy
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest
from flask import Flask
from flask_sqlalchemy import SQLAlchemy

from flask_idem import Idempotency, UsageError
from flask_idem.testing import run_tasks
from tests.tasks.test_keys import in_context

pytestmark = pytest.mark.databases("sqlite")


def test_the_same_source_in_two_modules_is_two_tasks(bank, tmp_path):
    def declare(module):
        module.write_text("def notify():\n    return CHANNEL\n")
        bank.task(runpy.run_path(str(module))["notify"])

    declare(tmp_path / "mail.py")
    with pytest.raises(UsageError, match="Two tasks"):
        declare(tmp_path / "sms.py")


@pytest.mark.parametrize("is_declared_first", [False, True])
def test_each_app_of_a_factory_runs_its_own_closure_after_a_restart(tmp_path, is_declared_first):
    ran = []

    def start_process():
        db = SQLAlchemy()
        idem = Idempotency(db, scope=str)

        def create_app(region):
            app = Flask(region)
            app.config["SQLALCHEMY_DATABASE_URI"] = f"sqlite:///{tmp_path}/{region}.db"
            app.config["IDEMPOTENCY_POLL_SECONDS"] = 0
            db.init_app(app)
            is_declared_first or idem.init_app(app)
            notify = idem.task(lambda: ran.append(region))
            is_declared_first and idem.init_app(app)
            return app, db, notify

        return [create_app(region) for region in ("eu", "us")]

    for app, db, notify in start_process():
        with app.app_context():
            db.create_all(), notify.defer(), db.session.commit()
    assert [run_tasks(app) for app, _, _ in start_process()] == [1, 1]
    assert ran == ["eu", "us"]


def test_a_generator_is_refused(bank):
    with pytest.raises(UsageError, match="yield"):
        bank.task(lambda: (yield))


def test_a_time_that_could_not_be_read_back_is_refused(bank):
    never = datetime.max.replace(tzinfo=ZoneInfo("America/New_York"))
    with pytest.raises(UsageError, match="read back"):
        in_context(bank, bank.task(lambda until: None).defer, never)
