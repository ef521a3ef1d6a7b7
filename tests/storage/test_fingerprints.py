"""With encryption on, a leaked table does not let anyone test a guess of a body."""

import pytest
from cryptography.fernet import Fernet
from flask import redirect, request

from flask_idem import IdempotencyError, UsageError, attempt
from tests.support.bank import IN_PROGRESS, Gate, is_replay, problem

OLD, NEW = (Fernet.generate_key().decode() for _ in range(2))
OTHER = {"amount": 6}


@pytest.fixture
def deploy(make_bank):
    def deploy(*keys):
        bank = make_bank(IDEMPOTENCY_ENCRYPTION_KEYS=keys)
        bank.route()(bank.pay)
        bank.route("/old")(lambda: redirect("/pay", 307))
        bank.route("/bound")(lambda: (attempt.derived_key("charge"), 500))
        bank.route("/case", atomic=False)(lambda: ("", 500))
        bank.echo = bank.task(lambda value: value, name="echo")
        return bank

    return deploy


def once(bank, pin):
    with bank.app.app_context():
        ran = bank.idem.once("card", 1, dict, payload=pin).ran
        bank.session.commit()
        return ran


def call(bank, pin):
    with bank.app.app_context():
        return bank.echo.using(key=1, caller="bob")(pin)


def defer(bank, pin):
    with bank.app.app_context():
        bank.echo.using(key=1).defer(pin)
        bank.session.commit()


def store_every_kind(bank):
    bank.post(), once(bank, 1234), call(bank, 1234)
    for name in ("bound", "case"):
        bank.post(f"/{name}", key=name)
    bank.post("/old", key="moved"), bank.post(key="moved")


def check_every_kind(bank):
    assert is_replay(bank.post())
    assert is_replay(bank.post("/old", key="moved"))
    assert bank.post("/case", key="case").status_code == 409
    assert (once(bank, 1234), call(bank, 1234), defer(bank, 1234)) == (False, 1234, None)
    assert bank.runs == 0
    for path, key in [("/pay", "moved"), ("/old", "moved"), ("/bound", "bound"), ("/case", "case")]:
        assert bank.post(path, key=key, json=OTHER).status_code == 422
    for use in (once, call, defer):
        with pytest.raises(IdempotencyError, match="with other"):
            use(bank, 4321)


def clear(bank):
    for table in ("records", "reservations"):
        bank.sql(f"DELETE FROM idempotency_{table}")


def fingerprints(bank):
    rows = bank.sql("SELECT fingerprint FROM idempotency_records WHERE state <> 'pointer'")
    rows += bank.sql("SELECT fingerprint FROM idempotency_reservations")
    return {bytes(fingerprint) for (fingerprint,) in rows}


def test_nothing_that_a_guess_would_give_is_stored(deploy):
    store_every_kind(guesser := deploy())
    ((redirect_id,),) = guesser.sql("SELECT id FROM idempotency_records WHERE status = 307")
    guesses = {*fingerprints(guesser), bytes(redirect_id)[12:]}
    clear(guesser)
    store_every_kind(bank := deploy(OLD))
    stored = bank.stored_bytes()
    assert not [guess for guess in guesses if guess[:8] in stored or guess[-8:] in stored]
    check_every_kind(deploy(OLD))


def test_retries_span_the_turning_on_of_encryption(deploy):
    store_every_kind(plain := deploy())
    guesses = fingerprints(plain)
    check_every_kind(bank := deploy(OLD))
    bank.lapse_reservations()
    assert bank.cli("sweep").exit_code == bank.cli("rekey").exit_code == 0
    assert not guesses & fingerprints(bank)
    check_every_kind(bank)


def test_retries_span_a_rotation(deploy):
    store_every_kind(deploy(OLD))
    check_every_kind(both := deploy(NEW, OLD))
    assert both.cli("rekey").exit_code == both.cli("rekey").exit_code == 0
    check_every_kind(bank := deploy(NEW))
    with bank.app.app_context():
        assert bank.idem.erase("bob").records == 1  # Its pointer still leads to the result.


@pytest.mark.databases("sqlite")
def test_a_redirect_that_is_stored_under_both_keys_is_rekeyed(deploy):
    deploy(OLD).post("/old")
    (both := deploy(NEW, OLD)).post("/old")
    assert (both.count("records"), both.cli("rekey").exit_code, both.count("records")) == (2, 0, 1)


@pytest.mark.databases("sqlite")
@pytest.mark.parametrize("keys", [[NEW], []], ids=["another key", "no key"])
def test_a_worker_without_the_key_neither_runs_nor_says_reused(deploy, keys):
    store_every_kind(deploy(OLD))
    bank = deploy(*keys)
    for path, key in [("/pay", "moved"), ("/old", "moved"), ("/bound", "bound"), ("/case", "case")]:
        with pytest.raises(UsageError, match="cannot be decrypted"):
            bank.post(path, key=key)
    for use in (once, call, defer):
        with pytest.raises(UsageError, match="cannot be decrypted"):
            use(bank, 1234)
    assert bank.runs == 0


@pytest.mark.databases("postgresql")
def test_a_running_request_is_known_to_every_worker_with_its_key(deploy):
    gate, (first, rotated, keyless) = Gate(), (deploy(OLD), deploy(NEW, OLD), deploy())
    for bank in (first, rotated, keyless):
        bank.route("/slow")(lambda: gate.wait() or request.json)
    with gate.holding(lambda: first.post("/slow")):
        assert problem(rotated.post("/slow")) == IN_PROGRESS
        assert rotated.post("/slow", json=OTHER).status_code == 422
        with pytest.raises(UsageError, match="cannot be decrypted"):
            keyless.post("/slow")
