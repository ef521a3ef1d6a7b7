import gc
import json
import sys
from itertools import islice

import pytest

from flask_idem import policies
from tests.support.bank import EVERYWHERE, Gate, in_parallel, is_replay, problem
from tests.support.processes import wait_until


@pytest.mark.databases(*EVERYWHERE)
def test_the_sweep_takes_what_has_expired_and_nothing_else(bank):
    bank.route()(bank.pay)
    bank.route("/debit", policy=policies.WALLET)(bank.pay)
    bank.post(), bank.post("/debit", json={"operationId": 1})
    bank.lapse_reservations()
    bank.add_expired_records(1100)
    swept = json.loads(bank.cli("sweep", "--json").stdout)
    assert swept == {"reservations_deleted": 2, "records_deleted": 1100}
    assert is_replay(bank.post())
    assert is_replay(bank.post("/debit", json={"operationId": 1}))


def test_the_sweep_leaves_a_running_attempt_alone(bank):
    gate = Gate()
    bank.route()(lambda: gate.wait() or {})
    with gate.holding(bank.post):
        bank.cli("sweep")
        assert problem(bank.post())[0] == 409


def test_a_leftover_reservation_does_not_block_a_swept_key(bank):
    bank.route()(bank.pay)
    bank.post()
    bank.sql("UPDATE idempotency_records SET expires_at = 0")
    bank.cli("sweep")
    assert bank.post().json == {"id": 2}


@pytest.mark.databases("sqlite")
def test_a_sweep_ends_although_reservations_keep_lapsing(bank):
    bank.route()(dict)
    bank.post()
    bank.lapse_reservations()
    batches = 0
    for _ in islice(bank.app.extensions["idempotency"].store.expiry.sweep_reservations(), 5):
        batches += 1
        bank.post(key=str(batches))
        bank.lapse_reservations()
    assert batches == 1


def test_several_apps_sweep_in_the_background_at_once(make_bank):
    banks = [make_bank(IDEMPOTENCY_SWEEP_SECONDS=0.1) for _ in range(2)]
    banks[0].add_expired_records(2000)
    for bank in banks:
        bank.route()(dict)
    in_parallel(lambda number: banks[number].post(key=str(number)), 2)
    expiry = banks[0].app.extensions["idempotency"].store.expiry
    in_parallel(lambda _: sum(expiry.sweep_records()), 3)
    wait_until(lambda: banks[0].count("records") == 2, 30)
    banks[0].sql("UPDATE idempotency_records SET expires_at = 0")
    wait_until(lambda: banks[0].count("records") == 0, 30)


@pytest.mark.databases("sqlite")
def test_memory_does_not_grow_with_the_keys_served(bank):
    bank.sql("PRAGMA journal_mode = WAL")
    bank.route()(dict)

    def blocks_after(keys):
        for key in keys:
            bank.post(key=str(key))
        gc.collect()
        return sys.getallocatedblocks()

    warm = blocks_after(range(300))
    assert blocks_after(range(300, 900)) - warm < 500
