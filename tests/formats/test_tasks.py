"""Tasks that any released version stored must open in this one: waiting, half done or failed."""

import json
from datetime import date
from pathlib import Path

import pytest

from flask_idem import IdempotencyError, UsageError
from flask_idem.testing import run_tasks
from tests.formats.samples import ENCRYPTION_KEY
from tests.formats.task_samples import PRICE, TasksSinceFormat3
from tests.formats.test_formats import load


@pytest.fixture
def bank(make_bank, format_):
    bank = make_bank(IDEMPOTENCY_ENCRYPTION_KEYS=ENCRYPTION_KEY)
    bank.tasks = TasksSinceFormat3(bank)
    load(bank, json.loads(Path(__file__).with_name(f"tasks_v{format_}.json").read_text()))
    return bank


@pytest.mark.parametrize(("format_", "stored_price"), [(2, "1.10"), (3, PRICE)])
def test_each_is_finished_once_with_its_values_as_they_were_stored(bank, stored_price):
    (failed,) = (case for case in bank.cases() if case["task"] == "fail")
    assert (failed["kind"], failed["error"]) == ("failed task", "BadGateway")
    assert (failed["arguments"], failed["steps"]) == ([["failed", 3], {}], ["hold"])
    assert bank.cli("resolve", failed["id"], "--free").exit_code == 0
    run_tasks(bank.app)

    prices = {name: price for name, price, *_ in bank.tasks.seen}
    assert [prices[name] for name in ("in a view", "half done", "failed")] == [stored_price] * 3
    assert prices["waiting"] == PRICE
    # The first three had made their holds before the upgrade.
    assert sorted(amount for amount in bank.amounts() if abs(amount) < 5) == [-4, 1, 2, 3, 4]
    assert bank.post().json == ["1.10"]
    with bank.app.app_context():
        assert bank.idem.once("price", 1, dict) == (stored_price, False)


@pytest.mark.parametrize("format_", [3])
def test_keys_and_tasks_that_gave_up(bank):
    tasks = bank.tasks
    (given_up,) = (case for case in bank.cases() if case["task"] == "refused")
    assert given_up["error"] == "GiveUp: The account is closed."
    with bank.app.app_context():
        assert tasks.send.using(key=("done", "1"))("keyed and done", amount=5) == PRICE
        tasks.send.using(key="later").defer("keyed", 6)
        with pytest.raises(IdempotencyError, match="other arguments"):
            tasks.send.using(key="later").defer("keyed", 7)
        with pytest.raises(UsageError, match="must not run again"):
            bank.idem.resolve(given_up["id"], free=True)
        bank.session.commit()
    run_tasks(bank.app)
    assert ("refund", date(2027, 1, 2)) in tasks.seen
    assert sorted(amount for amount in bank.amounts() if abs(amount) >= 5) == [-6, 6]
