import pytest
from cryptography.fernet import Fernet

from flask_idem import UsageError, attempt
from tests.support.bank import is_replay

OLD, NEW = (Fernet.generate_key().decode() for _ in range(2))


@pytest.fixture
def deploy(make_bank):
    def deploy(keys):
        bank = make_bank(IDEMPOTENCY_ENCRYPTION_KEYS=keys)
        bank.route()(lambda: bank.pay() and ({"iban": "private"}, {"Holder": "private"}))
        return bank

    return deploy


def test_nothing_stored_can_be_read(deploy):
    bank = deploy([OLD.encode()])
    bank.route("/step")(lambda: (attempt.step("one", lambda: "private"), 500))
    bank.route("/case", atomic=False)(lambda: ("", 500))
    bank.post(), bank.post("/step", key="step"), bank.post("/case", key="private")
    assert bank.count("records") == 3
    assert b"private" not in bank.stored_bytes()
    assert bank.post().json == {"iban": "private"}


@pytest.mark.databases("memory")
def test_rekey_says_that_keys_in_the_environment_are_not_read(make_bank, monkeypatch):
    monkeypatch.setenv("IDEMPOTENCY_ENCRYPTION_KEYS", NEW)
    result = make_bank().cli("rekey")
    assert result.exit_code == 1
    assert "IDEMPOTENCY_ENCRYPTION_KEYS is not set in app.config" in result.output


def test_rotation(deploy):
    deploy("").post(key="plain")
    deploy(OLD).post(key="old")
    both = deploy(f"{NEW}, {OLD}")
    both.post(key="new")
    assert all(is_replay(both.post(key=key)) for key in ("plain", "old", "new"))
    assert both.cli("rekey").exit_code == 0
    assert all(is_replay(deploy(NEW).post(key=key)) for key in ("plain", "old", "new"))
    assert b"private" not in both.stored_bytes()


@pytest.mark.databases("sqlite")
@pytest.mark.parametrize("keys", [NEW, ""], ids=["another key", "no key"])
def test_a_record_that_cannot_be_decrypted_is_never_rerun(deploy, keys):
    deploy(OLD).post()
    bank = deploy(keys)
    with pytest.raises(UsageError, match="cannot be decrypted"):
        bank.post()
    assert (bank.runs, bank.amounts()) == (0, [5])


@pytest.mark.databases("sqlite")
def test_a_payload_does_not_open_in_another_callers_row(deploy):
    bank = deploy(OLD)
    bank.post(caller="ann")
    ((payload,),) = bank.sql("SELECT payload FROM idempotency_records")
    bank.post(caller="bob")
    bank.sql("UPDATE idempotency_records SET payload = :payload", payload=payload)
    with pytest.raises(UsageError, match="cannot be decrypted"):
        bank.post(caller="bob")
