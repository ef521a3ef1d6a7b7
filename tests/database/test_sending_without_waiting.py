"""On psycopg 3 and PyMySQL a response leaves before the reply to the write that stores it."""

import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from flask_idem import attempt
from tests.support.bank import IN_PROGRESS, Bank, Gate, in_parallel, is_replay, problem
from tests.support.processes import wait_until
from tests.support.proxy import BlackHole

pytestmark = pytest.mark.databases("postgresql", "mariadb")


@pytest.fixture(autouse=True)
def _no_wait_for_the_reply(request, monkeypatch):
    monkeypatch.setattr(Bank, "reads_responses", False)
    if "options" not in request.fixturenames:  # On a busy machine any attempt may be slow.
        monkeypatch.setattr("flask_idem.lifecycle.conclusion._QUICK_ATTEMPT_SECONDS", 30)


def is_store(sql):
    return bool(re.match(r"UPDATE \S+\.idempotency_records", sql))


def states(bank):
    return [state for (state,) in bank.sql("SELECT state FROM idempotency_records")]


@contextmanager
def holding_back(proxy, matches=is_store):
    """Keep a statement from the database until the block ends, or the yielded event is set."""
    released = threading.Event()
    with proxy.watching(lambda moment, sql: matches(sql) and released.wait(30)):
        try:
            yield released
        finally:
            released.set()


@contextmanager
def failing_once(proxy, fault):
    faults = [fault]

    def strike(moment, sql):
        if is_store(sql) and faults:
            raise faults.pop()

    with proxy.watching(strike):
        yield
    assert not faults


@pytest.fixture
def beyond(make_bank_beyond):
    bank = make_bank_beyond(IDEMPOTENCY_LEASE_SECONDS=6)
    bank.route()(bank.pay)
    bank.post(key="warm-up").close()
    bank.sql("DELETE FROM idempotency_records")
    return bank


def test_the_response_leaves_first_and_its_close_waits_for_the_reply(beyond, proxy):
    with holding_back(proxy) as released:
        response = beyond.post()
        assert (response.status_code, states(beyond)) == (201, ["unknown"])
        threading.Timer(0.2, released.set).start()

        response.close()

        assert states(beyond) == ["done"]


def test_the_next_use_of_the_connection_collects_the_reply(beyond, proxy):
    with holding_back(proxy) as released:
        first = beyond.post()
        threading.Timer(0.3, released.set).start()
        retry = beyond.post()
    assert (is_replay(retry), retry.data) == (True, first.data)


def test_a_prompt_retry_at_another_worker_looks_again(beyond, make_bank, proxy, monkeypatch):
    other = make_bank()
    other.route()(other.pay)
    other.post(key="warm-up").close()
    sleep = time.sleep
    with holding_back(proxy) as released:
        first = beyond.post()
        beyond.sql("UPDATE idempotency_records SET written_at = written_at + 60000")

        def let_it_land(seconds):
            if threading.current_thread() is threading.main_thread() and not released.is_set():
                released.set()
                first.close()
            sleep(seconds)

        monkeypatch.setattr(time, "sleep", let_it_land)
        assert is_replay(other.post())


@pytest.mark.parametrize(
    ("atomic", "age_ms", "looks_again"),
    [(None, -9000, True), (None, 2000, False), (False, -9000, False)],
)
def test_only_a_new_case_of_the_default_mode_is_looked_at_again(
    make_bank_beyond, proxy, atomic, age_ms, looks_again
):
    bank, gate = make_bank_beyond(), Gate()
    options = {} if atomic is None else {"atomic": atomic}
    bank.route(**options)(lambda: (bank.pay(), gate.wait())[0])
    with gate.holding(bank.post):
        bank.sql(f"UPDATE idempotency_records SET written_at = written_at - ({age_ms})")
        with proxy.recording() as statements:
            assert problem(bank.post()) == IN_PROGRESS
    assert (sum(sql.startswith(("WITH", "INSERT IGNORE")) for sql in statements) > 1) == looks_again


@pytest.mark.parametrize("fault", [ConnectionError, BlackHole])
def test_a_write_that_is_lost_is_made_again_at_the_close(beyond, proxy, fault):
    with failing_once(proxy, fault):
        beyond.post().close()
    assert states(beyond) == ["done"]


@pytest.mark.parametrize("fault", [ConnectionError, BlackHole])
def test_a_loss_that_another_request_finds_harms_neither(beyond, proxy, fault):
    with failing_once(proxy, fault):
        unclosed = beyond.post()
        assert beyond.post(key="another").json["id"] == 3
    wait_until(lambda: states(beyond) == ["done", "done"], 10)
    assert beyond.post().data == unclosed.data


def test_a_write_on_a_connection_that_is_closed_unanswered_is_made_again(beyond, proxy):
    with failing_once(proxy, ConnectionError):
        unclosed = beyond.post()
        with beyond.engine.connect() as connection:
            connection.invalidate()  # It closes ours too.
        wait_until(lambda: states(beyond) == ["done"], 10)
    assert beyond.post().data == unclosed.data


def test_an_operators_decision_is_not_overwritten(beyond, proxy):
    with holding_back(proxy):
        response = beyond.post()
        beyond.sql("UPDATE idempotency_records SET revision = 1")
    response.close()
    assert beyond.sql("SELECT state, revision FROM idempotency_records") == [("unknown", 1)]


def test_a_record_that_has_been_deleted_since_is_not_put_back(beyond, proxy):
    with failing_once(proxy, ConnectionError):
        response = beyond.post()
        beyond.sql("DELETE FROM idempotency_records")
        response.close()
    assert states(beyond) == []


def test_a_free_that_comes_too_late_does_not_change_a_write_that_is_made_again(
    make_bank_beyond, proxy
):
    bank = make_bank_beyond()
    bank.route()(bank.pay)
    bank.app.after_request(lambda response: attempt.free() or response)
    with failing_once(proxy, ConnectionError):
        bank.post().close()
    assert states(bank) == ["done"]


def test_the_apps_own_timeout_interrupts_the_wait_for_an_earlier_reply(beyond, proxy):
    class OutOfTime(Exception):
        pass

    def interrupt(*_):
        raise OutOfTime

    earlier = signal.signal(signal.SIGUSR1, interrupt)
    with holding_back(proxy):
        beyond.post()
        threading.Timer(0.3, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1)).start()
        with pytest.raises(OutOfTime):
            beyond.post(key="another")
    signal.signal(signal.SIGUSR1, earlier)
    wait_until(lambda: states(beyond) == ["done"], 10)


def test_another_thread_takes_a_connection_that_has_no_reply_to_wait_for(make_bank_beyond, proxy):
    bank = make_bank_beyond()
    bank.route()(bank.pay)
    bank.route("/refuse")(lambda: ("", 422))
    database, all_have_one = bank.app.extensions["idempotency"].store.database, threading.Barrier(2)
    in_parallel(lambda _: database.run_alone(lambda _: all_have_one.wait(10)), 2)

    with ThreadPoolExecutor(1) as other, holding_back(proxy):
        bank.post()
        assert other.submit(bank.post, "/refuse", key="another").result(4).status_code == 422


def wrote_nothing(bank):
    return {}, 201


def finished_a_step(bank):
    return attempt.step("pay", lambda: bank.pay()[0]), 201


def slow(bank):
    time.sleep(0.55)  # A retry would not look again at its case, or might find its lease lapsed.
    return bank.pay()


def refused(bank):
    return {}, 422


@pytest.mark.parametrize(
    ("view", "options"),
    [
        (wrote_nothing, {}),
        (finished_a_step, {}),
        (refused, {}),
        (slow, {}),
        (lambda bank: bank.pay(), {"atomic": False}),
    ],
)
def test_any_other_last_write_is_waited_for(make_bank_beyond, proxy, view, options):
    bank, has_answered, is_held = make_bank_beyond(), threading.Event(), threading.Event()
    bank.route(**options)(lambda: (view(bank), has_answered.set())[0])
    bank.post(key="warm-up").close()
    has_answered.clear()

    def is_last(sql):
        return has_answered.is_set() and "idempotency_" in sql and not is_held.set()

    with ThreadPoolExecutor(1) as pool, holding_back(proxy, is_last):
        request = pool.submit(bank.post)
        assert is_held.wait(10)
        with pytest.raises(TimeoutError):
            request.result(0.2)


@pytest.mark.databases("postgresql")
def test_a_response_larger_than_the_sockets_buffers_has_all_left_before_the_answer(make_bank):
    bank, body = make_bank(IDEMPOTENCY_MAX_RESPONSE_BYTES=2**25), b"x" * 2**24
    bank.route()(lambda: (bank.pay(), body)[1])
    unclosed = bank.post()
    wait_until(lambda: states(bank) == ["done"], 10)
    assert bank.post().data == unclosed.data == body


def test_a_close_runs_the_apps_own_functions_once_the_response_is_stored(make_bank_beyond):
    bank, seen = make_bank_beyond(), []

    @bank.route()
    def pay():
        response = bank.app.make_response(bank.pay())
        response.call_on_close(lambda: seen.append(states(bank)))
        return response

    response = bank.post()
    assert seen == []
    response.close()
    assert seen == [["done"]]


@pytest.mark.databases("mariadb")
def test_behind_a_pooler_for_mysql_the_write_is_waited_for(make_bank_beyond, proxy, monkeypatch):
    monkeypatch.setattr("pymysql.Connection.thread_id", lambda _: 2**31)  # as a pooler would send
    bank = make_bank_beyond()
    bank.route()(bank.pay)
    with ThreadPoolExecutor(1) as pool, holding_back(proxy):
        request = pool.submit(bank.post)
        wait_until(lambda: states(bank))
        with pytest.raises(TimeoutError):
            request.result(0.2)
