"""Work that was dropped unfinished is never called completed."""

import pytest
from cryptography.fernet import Fernet

from flask_idem import UsageError
from tests.console.desk import Desk
from tests.support.bank import KEY, THREE

pytestmark = pytest.mark.databases(*THREE)


@pytest.fixture(params=["plain", "encrypted"])
def desk(make_bank, request):
    keys = [Fernet.generate_key().decode()] if request.param == "encrypted" else []
    desk = Desk(make_bank(IDEMPOTENCY_ENCRYPTION_KEYS=keys))
    desk.add_payouts()
    return desk


def state(desk):
    desk.bank.cli("rekey")
    record = desk.ask("lookup", "ann", KEY)
    return record.state, record.status


def test_a_discarded_task(desk):
    case_id = desk.open_case("/payouts").removeprefix("/cases/")
    printed = desk.bank.cli("resolve", case_id, "--discard").output
    assert "nothing will undo them: hold" in printed
    assert state(desk) == ("discarded", None)
    assert "discarded" in desk.bank.cli("show", "--id", case_id).output
    retry = desk.bank.post("/payouts")
    assert (retry.status_code, "may not have taken effect" in retry.text) == (410, True)

    desk.ask("erase", "ann")
    assert state(desk) == ("discarded", None)
    assert desk.ask("forget", "ann", KEY) == 1


@pytest.mark.parametrize("path", ["/pay", "/payouts"])
def test_a_case_that_is_erased_while_open(desk, path):
    desk.open_case(path)
    desk.ask("erase", "ann")
    desk.bank.sql("UPDATE idempotency_records SET status = NULL")  # Only the payload says so.
    assert state(desk) == ("discarded", None)


def test_an_erased_outcome_is_still_completed(desk):
    desk.is_broken = False
    desk.bank.post()
    desk.ask("erase", "ann")
    assert state(desk) == ("completed", 201)


@pytest.mark.parametrize("how", ["discard", "erase"])
def test_what_an_older_version_dropped(desk, how):
    case_id = desk.open_case("/payouts" if how == "discard" else "/pay").removeprefix("/cases/")
    desk.ask("resolve", case_id, discard=True) if how == "discard" else desk.ask("erase", "ann")
    desk.bank.sql("UPDATE idempotency_records SET payload = :nothing", nothing=b"\x05\xc0")
    assert state(desk) == ("discarded", None)


@pytest.mark.parametrize("status", [204, 205, 304])
def test_a_body_that_would_never_be_sent_is_refused(bank, status):
    desk = Desk(bank)
    case_id = desk.open_case().removeprefix("/cases/")
    with pytest.raises(UsageError, match=f"A {status} has no body"):
        desk.ask("resolve", case_id, status=status, body={})
    assert "has no body" in bank.cli("resolve", case_id, "--status", status, "--body", "1").output
    assert desk.ask("resolve", case_id, status=status) == 1
