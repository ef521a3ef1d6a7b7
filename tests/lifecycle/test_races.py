"""Duplicates, leases and the fence, with threads. tests/faults does it with processes."""

import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace

import pytest
import sqlalchemy as sa
from flask import request

from flask_idem import attempt, outcome_reached
from tests.support.bank import IN_PROGRESS, SERVERS, Gate, in_parallel, is_replay, problem
from tests.support.processes import wait_until


def test_copies_at_once_run_once(bank):
    bank.route()(bank.pay)
    for round_ in range(5):
        answers = in_parallel(lambda _, key=str(round_): bank.post(key=key), 12)
        assert {answer.status_code for answer in answers} <= {201, 409}
    assert (bank.runs, len(bank.amounts())) == (5, 5)


@pytest.mark.parametrize("spoil", ["lapse", "expire"])
def test_copies_at_once_take_over_once(bank, spoil):
    bank.route()(bank.pay)
    bank.post()
    if spoil == "lapse":
        bank.sql("DELETE FROM idempotency_records")
        bank.lapse_reservations()
    else:
        bank.sql("UPDATE idempotency_records SET expires_at = 0")
    answers = in_parallel(lambda _: bank.post(), 12)
    assert {answer.status_code for answer in answers} <= {201, 409}
    assert bank.post().status_code == 201
    assert bank.runs == 2


@pytest.mark.parametrize(("body", "status"), [({"amount": 5}, 201), ({"amount": 6}, 422)])
def test_an_overtaken_attempt_is_undone_and_answers_as_a_duplicate(bank, body, status):
    gate = Gate()
    bank.route()(lambda: gate.wait() or bank.pay())
    with gate.holding(bank.post) as overtaken:
        bank.lapse_reservations()
        successor = bank.post(json=body)
    assert (successor.status_code, overtaken.result().status_code) == (201, status)
    assert status != 201 or overtaken.result().json == successor.json
    assert (bank.runs, bank.amounts()) == (2, [5])


@pytest.mark.parametrize("resumes", [False, True])
def test_an_overtaken_attempt_does_not_get_to_refund(make_bank, database, resumes):
    level = {} if database == "sqlite" else {"isolation_level": "REPEATABLE READ"}
    bank = make_bank(SQLALCHEMY_ENGINE_OPTIONS=level)
    gate, refunds = Gate(), []

    @bank.route()
    def view():
        if resumes:
            attempt.step("charge", dict)
        bank.Payment.query.filter_by(id=0).all()
        gate.wait()
        try:
            return bank.pay()
        except Exception:
            refunds.append(1)
            raise

    with gate.holding(bank.post) as overtaken:
        bank.lapse_reservations()
        bank.post()
    assert (refunds, bank.amounts(), is_replay(overtaken.result())) == ([], [5], True)


def test_an_overtaken_attempt_that_wrote_nothing_gives_the_winners_answer(bank):
    gate = Gate()
    bank.route()(lambda: [bank.runs, gate.wait()])
    with gate.holding(bank.post) as overtaken:
        bank.lapse_reservations()
        assert bank.post().json == [2, None]
    assert overtaken.result().json == [2, None]


def test_an_overtaken_attempt_that_fails_does_not_free_its_successors_key(bank):
    first, second = Gate(), Gate()
    bank.route()(lambda: (first.wait() or ("", 500)) if bank.runs == 1 else second.wait() or {})
    with first.holding(bank.post) as overtaken:
        bank.lapse_reservations()
        with second.holding(bank.post):
            first.open()
            assert overtaken.result().status_code == 500
            assert problem(bank.post()) == IN_PROGRESS


@pytest.mark.databases(*SERVERS)
def test_a_duplicate_does_not_wait_for_a_record_that_is_not_yet_committed(bank, monkeypatch):
    gate, records = Gate(), bank.app.extensions["idempotency"].store.fence
    write = records.write
    monkeypatch.setattr(records, "write", lambda *a, **k: write(*a, **k) or gate.wait())
    bank.route()(lambda: bank.pay() and bank.pay())  # The first record may share its COMMIT's trip.
    with gate.holding(bank.post) as first:
        assert problem(bank.post()) == IN_PROGRESS
    assert first.result().status_code == 201


def test_an_attempt_is_abandoned_after_the_longest_time_allowed(make_bank):
    bank = make_bank(IDEMPOTENCY_LEASE_SECONDS=0.3, IDEMPOTENCY_MAX_ATTEMPT_SECONDS=0.6)
    gate = Gate()
    bank.route()(lambda: gate.wait() or bank.pay())
    with gate.holding(bank.post) as abandoned:
        wait_until(lambda: bank.post().status_code == 201, 20)
    assert is_replay(abandoned.result())
    assert bank.amounts() == [5]


@pytest.mark.databases(*SERVERS)
@pytest.mark.parametrize("level", ["REPEATABLE READ", "SERIALIZABLE"])
def test_stricter_isolation_with_renewals_and_a_race(make_bank, level):
    bank = make_bank(
        SQLALCHEMY_ENGINE_OPTIONS={"isolation_level": level}, IDEMPOTENCY_LEASE_SECONDS=1
    )
    bank.app.before_request(lambda: bank.Payment.query.filter_by(id=0).first())
    gate = Gate()
    bank.route()(lambda: gate.wait() or bank.pay())
    with gate.holding(bank.post) as slow:
        lease = "SELECT expires_at FROM idempotency_reservations"
        before = bank.sql(lease)
        wait_until(lambda: bank.sql(lease) != before, 20)
    assert slow.result().status_code == 201

    def retry_until_done(number):
        while (answer := bank.post(key=str(number % 3))).status_code != 201:
            assert answer.json["retryable"]
        return answer.json["id"]

    assert len(set(in_parallel(retry_until_done, 9))) == 3
    assert len(bank.amounts()) == 4


def start_waiting(bank, pool, monkeypatch):
    """Send a duplicate. Returns its future, and how many connections were out at each sleep."""
    sleep, connections = time.sleep, []

    def watched_sleep(seconds):
        connections.append(bank.engine.pool.checkedout())
        sleep(seconds)

    clock = SimpleNamespace(sleep=watched_sleep, monotonic=time.monotonic)
    monkeypatch.setattr("flask_idem.routing.duplicates.time", clock)
    waiter = pool.submit(bank.post)
    wait_until(lambda: len(connections) > 1, 20)
    return waiter, set(connections)


@pytest.mark.parametrize("authenticates_in_database", [False, True])
@pytest.mark.parametrize("first_status", [201, 500])
def test_a_waiting_duplicate(bank, monkeypatch, first_status, authenticates_in_database):
    gate = Gate()
    if authenticates_in_database:
        bank.app.before_request(lambda: bank.Payment.query.filter_by(id=0).first())

    @bank.route(wait=timedelta(seconds=30), atomic=True)
    def view():
        gate.wait()
        return bank.pay()[0], first_status if bank.runs == 1 else 201

    with ThreadPoolExecutor(1) as pool, gate.holding(bank.post):
        waiter, connections_out = start_waiting(bank, pool, monkeypatch)
    assert connections_out == {int(authenticates_in_database)}  # the running view's
    if first_status == 500 and authenticates_in_database:
        assert problem(waiter.result()) == IN_PROGRESS
        assert bank.post().status_code == 201
    else:
        assert waiter.result().status_code == 201
        assert is_replay(waiter.result()) == (first_status == 201)
    assert bank.amounts() == [5]


@pytest.mark.databases(*SERVERS)
def test_a_full_pool_is_a_503_that_frees_the_key(make_bank):
    bank = make_bank(
        SQLALCHEMY_ENGINE_OPTIONS={"pool_size": 1, "max_overflow": 0, "pool_timeout": 0.05}
    )
    bank.route()(bank.pay)
    kinds = []
    with outcome_reached.connected_to(lambda _, outcome: kinds.append(outcome.kind), bank.app):
        with bank.engine.connect() as hog:
            hog.execute(sa.select(1))
            assert bank.post().status_code == 503
        assert bank.post().status_code == 201
    assert kinds == ["unavailable", "completed"]


@pytest.mark.databases("postgresql")
@pytest.mark.parametrize("path", ["/plain", "/pay"])
def test_unrelated_requests_do_not_conflict_on_our_table(make_bank, path):
    bank = make_bank(TESTING=False, SQLALCHEMY_ENGINE_OPTIONS={"isolation_level": "SERIALIZABLE"})
    gate = Gate()

    def view():
        bank.add(1)
        bank.session.commit()
        bank.add(2)
        bank.session.flush()
        if "Slow" in request.headers:
            gate.wait()
        bank.session.commit()
        return {}, 201

    bank.route()(view)
    bank.plain_route()(view)
    bank.post(path, key="c" * 16)
    bank.sql("ANALYZE idempotency_records")  # As autovacuum does. A small table is then scanned.
    with gate.holding(lambda: bank.post(path, key="a" * 16, headers=[("Slow", "1")])) as slow:
        assert bank.post(path, key="b" * 16).status_code == 201
    assert (slow.result().status_code, bank.cases()) == (201, [])
