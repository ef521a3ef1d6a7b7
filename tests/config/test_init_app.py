"""Set-up mistakes name their fix, and apps stay apart."""

import gc
import subprocess
import sys
import threading
import weakref
from datetime import timedelta

import pytest
from flask import Blueprint, Flask
from flask_sqlalchemy import SQLAlchemy

from flask_idem import Idempotency, UsageError, attempt, idempotent
from tests.support.bank import EVERYWHERE, KEY, SERVERS, Bank, ignoring_result, is_replay
from tests.support.processes import wait_until

pytestmark = pytest.mark.databases("memory")


def bare_app(db, **config):
    app = Flask(__name__)
    app.config.update(TESTING=True, SQLALCHEMY_DATABASE_URI="sqlite://", **config)
    db.init_app(app)
    return app


@pytest.mark.databases(*EVERYWHERE)
def test_missing_tables(make_bank):
    bank = make_bank(create_tables=False)
    bank.route()(bank.pay)
    with pytest.raises(UsageError, match=r"db\.create_all\(\)"):
        bank.post()
    with bank.app.app_context():
        with pytest.raises(UsageError, match=r"db\.create_all\(\)"):
            bank.idem.once("award", 1, dict)
        bank.session.rollback()
        bank.db.create_all()
    assert bank.post().status_code == 201


@pytest.mark.databases(*SERVERS)
def test_a_wrong_database_name_is_not_passed_off_as_an_outage(make_bank, database_url):
    bank = make_bank(SQLALCHEMY_DATABASE_URI=f"{database_url}x", create_tables=False, TESTING=False)
    bank.route()(bank.pay)
    assert bank.post().status_code == 500


@pytest.mark.parametrize("entrance", ["decorator", "app", "blueprint"])
def test_no_init_app(entrance):
    db, api = SQLAlchemy(), Blueprint("api", __name__)
    idem, app = Idempotency(db, scope=str), bare_app(db)
    api.post("/pay")(idempotent(lambda: {}) if entrance == "decorator" else lambda: {})
    if entrance != "decorator":
        idem.protect(api if entrance == "blueprint" else app)
    app.register_blueprint(api)
    with pytest.raises(UsageError, match=r"idem\.init_app\(app\)"):
        app.test_client().post("/pay")


def test_init_app_in_the_wrong_order_or_twice(bank):
    with pytest.raises(UsageError, match=r"db\.init_app\(app\) before"):
        bank.idem.init_app(Flask(__name__))
    with pytest.raises(UsageError, match="already"):
        bank.idem.init_app(bank.app)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("LEASE_SECONDS", "soon"),
        ("LEASE_SECONDS", 0),
        ("LEASE_SECOND", 5),
        ("SWEEP_SECONDS", "nan"),
        ("POLICY", "strype"),
        ("REPLAY_ENABLED", "maybe"),
        ("ATOMIC", "mostly"),
        ("MAX_RESPONSE_BYTES", -1),
        ("ENCRYPTION_KEYS", "private"),
        ("ENCRYPTION_KEYS", 5),
    ],
)
def test_a_bad_setting(make_bank, name, value):
    with pytest.raises(UsageError, match=rf"IDEMPOTENCY_{name}(:| must)") as raised:
        make_bank(**{f"IDEMPOTENCY_{name}": value})
    assert "private" not in str(raised.value)


@pytest.mark.parametrize(
    "options",
    [
        {"retention": 60},
        {"retention": timedelta(0)},
        {"secrets": "apiKey"},
        {"on_refusal": "drop"},
        {"policy": "WALLET"},
        {"atomic": "false"},
        {"commit": 1},
        {"repeat_decorators": "yes"},
        {"vary": "X-Api-Version"},
        {"vary": [""]},
        {"ignore": "meta.traceId"},
        {"ignore": [1]},
        {"scope": None},
        {"requierd": False},
    ],
)
def test_a_bad_option(bank, options):
    for use in (idempotent, lambda **given: bank.idem.protect(bank.app, **given)):
        with pytest.raises(UsageError, match=f"{next(iter(options))}: "):
            use(**options)


def test_options_that_contradict_each_other():
    with pytest.raises(UsageError, match="on_refusal can only be 'keep'"):
        idempotent(atomic=False, on_refusal="undo")


@pytest.mark.parametrize(("setting", "amounts"), [("true", []), ("false", [5])])
def test_atomic_as_the_apps_default(make_bank, setting, amounts):
    bank = make_bank(IDEMPOTENCY_ATOMIC=setting)
    bank.route()(lambda: bank.pay() and ("", 500))
    assert (bank.post().status_code, bank.amounts()) == (500, amounts)


@pytest.mark.parametrize("db", [None, SQLAlchemy, SQLAlchemy().session, Flask(__name__)])
def test_a_first_argument_that_is_no_db(db):
    with pytest.raises(UsageError, match="first argument"):
        Idempotency(db, scope=str)


def test_binds_but_no_default_database():
    app = Flask(__name__)
    app.config["SQLALCHEMY_BINDS"] = {"audit": "sqlite://"}
    with pytest.raises(UsageError, match="SQLALCHEMY_DATABASE_URI"):
        Idempotency(SQLAlchemy(app), scope=str, app=app)


def test_attempt_outside_a_guarded_view():
    with pytest.raises(UsageError, match="only inside a view"):
        attempt.derived_key("charge")


def test_one_extension_serves_several_apps():
    db = SQLAlchemy()
    idem = Idempotency(db, scope=lambda: 1)
    view = idempotent(lambda: {})
    clients = []
    for policy in ("default", "tanitar"):
        app = bare_app(db, IDEMPOTENCY_POLICY=policy)
        idem.init_app(app)
        app.post("/pay")(view)
        with app.app_context():
            db.create_all()
        clients.append(app.test_client())
    codes = [client.post("/pay").json["code"] for client in clients]
    assert codes == ["IDEMPOTENCY_KEY_REQUIRED", "ACCESS_IDEMPOTENCY_REQUIRED"]
    assert not any(is_replay(c.post("/pay", headers={"Idempotency-Key": KEY})) for c in clients)


@pytest.mark.databases("sqlite")
def test_a_suite_of_many_apps_leaks_neither_threads_nor_apps(database_url):
    threads, apps = threading.active_count(), []
    for number in range(30):
        bank = Bank(database_url, IDEMPOTENCY_SWEEP_SECONDS=0.05, IDEMPOTENCY_LEASE_SECONDS=0.2)
        bank.route()(bank.pay)
        assert bank.post(key=str(number)).status_code == 201
        apps += [weakref.ref(bank.app), weakref.ref(bank.app.extensions["idempotency"])]
    del bank
    assert threading.active_count() <= threads + 6
    wait_until(lambda: gc.collect() >= 0 and not any(app() for app in apps), 20)


@pytest.mark.databases("sqlite")
def test_nothing_starts_before_the_first_protected_request(database_url):
    program = f"""
import threading
from tests.support.bank import Bank
bank = Bank({database_url!r})
bank.route()(bank.pay)
bank.cli("stats"), bank.post(method="GET")
print(threading.active_count())
bank.post()
print(threading.active_count())
"""
    run = [sys.executable, "-c", program]
    assert subprocess.check_output(run, env={"TZ": "UTC0"}, timeout=60).split() == [b"1", b"2"]


@pytest.mark.databases("sqlite", "postgresql", "mariadb")
def test_a_workers_first_connection_may_be_made_by_a_hook(make_bank):
    make_bank()
    worker = make_bank(create_tables=False)
    worker.app.before_request(ignoring_result(lambda: worker.Payment.query.count()))
    worker.route()(worker.pay)
    assert [is_replay(worker.post()) for _ in range(2)] == [False, True]
