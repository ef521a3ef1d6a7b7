"""A case's facts, the history and receipts that a released version stored must open in this one."""

import json
from decimal import Decimal
from pathlib import Path

import pytest

from tests.formats.operator_samples import SETTINGS, TRACE, add_routes
from tests.formats.test_formats import load
from tests.support.bank import BODY, KEY, is_replay

FIXTURES = sorted(Path(__file__).parent.glob("operator_v*.json"))


@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: path.stem)
def test_all_of_it_opens(make_bank, fixture):
    bank, pinned = make_bank(**SETTINGS), json.loads(fixture.read_text())
    add_routes(bank), load(bank, pinned)
    browser = bank.app.test_client()
    browser.set_cookie(*pinned["receipts"].split("=", 1))
    login = browser.post("/login", json=BODY, headers={"Idempotency-Key": "login", "Caller": "ann"})
    assert (is_replay(login), browser.get_cookie("session")) == (True, None)
    with bank.app.app_context():
        (case,) = bank.idem.cases(kind="outcome unknown")
        assert (case.route_arguments, case.trace_id) == ({"wallet": 7}, TRACE)
        assert (case.notes, case.error_place) == ({"due": Decimal("1.10")}, "shop.py:1")
        (entry,) = bank.idem.history(caller="ann")
        assert (entry.action, entry.status, entry.by) == ("answer", 201, "billing")
        assert bank.idem.lookup("ann", KEY).is_supplied
        assert bank.idem.erase("bob").records == 1
