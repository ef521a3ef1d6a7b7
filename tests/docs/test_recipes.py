"""The manual's longer recipes, as they are printed, on top of the README's app."""

import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from flask_idem.testing import run_tasks
from tests.support.processes import Server, send_signal, wait_until
from tests.support.redis import redis_server  # noqa: F401

pytestmark = pytest.mark.databases("sqlite", "postgresql", "mariadb")
sqlite_only = pytest.mark.databases("sqlite")


def is_replay(response):
    return "Idempotent-Replayed" in response.headers


class TestCompensation:
    @pytest.fixture
    def provider(self):
        return SimpleNamespace(keys=[], is_silent=False)

    @pytest.fixture
    def shop(self, cook, provider):
        def charge(card, key):
            provider.keys.append(key)
            if provider.is_silent:
                raise TimeoutError
            return card == "good"

        shop = cook("tasks", "Finishing for a client that has gone", charge=charge)
        shop.sql("INSERT INTO stock (id, units) VALUES (1, 1)")
        shop.buy = lambda card, key: shop.post("/purchases", {"item": 1, "cardToken": card}, key)
        shop.units = lambda: shop.sql("SELECT units FROM stock")[0]
        return shop

    def test_a_decline_releases_the_stock_once_and_replays(self, shop, provider, caplog):
        first, retry = shop.buy("bad", "a"), shop.buy("bad", "a")
        assert (first.status_code, retry.status_code, is_replay(retry)) == (402, 402, True)
        assert (shop.units(), len(provider.keys)) == (1, 1)

        assert (shop.buy("good", "b").status_code, shop.units()) == (201, 0)
        assert (shop.buy("good", "c").status_code, len(provider.keys)) == (409, 2)
        shop.sql("UPDATE stock SET units = 1")
        assert (shop.buy("good", "c").status_code, shop.units()) == (201, 0)
        assert caplog.text == ""

    def test_the_stock_comes_back_though_the_client_has_left(self, shop, provider):
        provider.is_silent = True
        assert (shop.buy("bad", "a").status_code, shop.units()) == (500, 0)
        provider.is_silent = False
        assert (run_tasks(shop.app), shop.units()) == (1, 1)
        assert (shop.buy("bad", "a").status_code, shop.units()) == (402, 1)
        assert provider.keys == provider.keys[:1] * 2


class CeleryWorker(Server):
    """Its `charge` notes each call in a file. While `freeze` exists, it then stops its process."""

    PREAMBLE = """
import os, pathlib, signal

def charge(amount, key):
    with open("calls", "a") as calls:
        print(key, file=calls)
    if os.path.exists("freeze"):
        os.remove("freeze")
        pathlib.Path("frozen").write_text(str(os.getpid()))
        signal.pause()
    return key
"""
    SETTINGS = """
celery.conf.worker_lost_wait = 0.1
celery.conf.broker_transport_options = {
    "visibility_timeout": 1, "unacked_restore_interval": 0.2, "unacked_restore_throttle": 1
} if os.path.exists("impatient") else {}
"""

    def __init__(self, source, pool):
        super().__init__()
        self.pool = pool
        (self.directory / "bank.py").write_text(self.PREAMBLE + source + self.SETTINGS)

    def command(self):
        alone = "--without-gossip", "--without-mingle", "--without-heartbeat"
        options = "--loglevel=INFO", f"--pool={self.pool}", "--concurrency=1", *alone
        return [sys.executable, "-m", "celery", "--app=bank:celery", "worker", *options]

    def ready(self):
        return " ready." in self.log()

    def read(self, name):
        file = self.directory / name
        return file.read_text().split() if file.exists() else []


@sqlite_only
class TestCelery:
    @pytest.fixture
    def broker(self, redis_server, monkeypatch):  # noqa: F811
        monkeypatch.setenv("BROKER_URL", redis_server.url)
        with redis_server.client() as client:
            client.flushall()
            yield client

    @pytest.fixture
    def bank(self, cook, broker):
        bank = cook("recipes", "Handing work to Celery", ("retry_delay=30", "retry_delay=0.2"))
        yield bank
        bank.names["celery"].close()

    def test_a_message_that_comes_twice_acts_once(self, bank, broker, monkeypatch):
        consume = bank.names["consume"]
        ids = [bank.post("/orders", {"amount": 5}, key).json["id"] for key in "aab"]
        assert (ids, broker.llen("celery")) == ([1, 1, 2], 0)

        def lose_the_brokers_answer(*arguments):
            consume.apply_async(arguments)
            raise ConnectionError

        with monkeypatch.context() as patch:
            patch.setattr(consume, "delay", lose_the_brokers_answer)
            assert run_tasks(bank.app) == 0
        assert run_tasks(bank.app) == 2
        messages = broker.llen("celery")
        assert messages >= 4  # A slow run may have outlasted a backoff.

        with CeleryWorker(bank.source, "solo") as worker:
            wait_until(lambda: worker.log().count("succeeded") == messages, 120)
            calls = worker.read("calls")
        assert sorted(bank.sql("SELECT payment_id FROM receipt")) == [1, 2]
        assert (
            sorted(bank.sql("SELECT charge_id FROM receipt")) == sorted({*calls}) == sorted(calls)
        )

    @pytest.mark.parametrize("pool", ["solo", "prefork"], ids=["whole worker", "pool process"])
    def test_killed_after_the_providers_call_it_sends_the_same_key(self, bank, pool):
        with CeleryWorker(bank.source, pool) as worker:
            self.kill_after_the_providers_call(bank, worker)
            if pool == "solo":
                worker.process.wait()
                (worker.directory / "impatient").touch()
                worker.start()
            # This is more than the three retries that Celery makes by default.
            wait_until(lambda: worker.log().count("409: Conflict") > 4, 60)
            assert (len(worker.read("calls")), bank.sql("SELECT id FROM receipt")) == (1, [])

            bank.sql("UPDATE idempotency_reservations SET expires_at = 0")
            wait_until(lambda: "succeeded" in worker.log(), 60)
            first, second = worker.read("calls")
        assert bank.sql("SELECT charge_id FROM receipt") == [first] == [second]

    def test_if_celery_never_comes_back_our_worker_finishes_it(self, bank):
        with CeleryWorker(bank.source, "solo") as worker:
            self.kill_after_the_providers_call(bank, worker)
            calls = worker.read("calls")
        bank.names["charge"] = lambda amount, key: key
        bank.sql("UPDATE idempotency_reservations SET expires_at = 0")
        assert (run_tasks(bank.app), bank.sql("SELECT charge_id FROM receipt")) == (1, calls)

    def kill_after_the_providers_call(self, bank, worker):
        (worker.directory / "freeze").touch()
        bank.post("/orders", {"amount": 5})
        assert run_tasks(bank.app) == 1
        (pid,) = wait_until(lambda: worker.read("frozen"), 60)
        send_signal(int(pid), signal.SIGKILL)


class TestBatch:
    @pytest.fixture
    def bank(self, cook):
        bank = cook("recipes", "A batch whose items have keys")

        def send(caller="demo", **amounts):
            items = [{"key": key, "amount": amount} for key, amount in amounts.items()]
            return bank.post("/batches", items, caller=caller).json

        bank.send = send
        return bank

    def test_each_item_has_an_outcome_of_its_own(self, bank):
        a, b, c = bank.send(a=1, b=2000, c=3)
        assert [item["status"] for item in (a, b, c)] == [201, 403, 201]

        changed, corrected, repeated = bank.send(c=4, b=2, a=1)
        assert (changed["status"], corrected["replayed"]) == (422, False)
        assert (repeated, bank.amounts()) == (a | {"replayed": True}, [1, 3, 2])

        bank.names["users"]["other"] = 2
        assert bank.send("other", a=9)[0]["replayed"] is False
        assert bank.post("/batches", [], caller="nobody").status_code == 401

    def test_after_a_failure_only_the_rest_is_done(self, bank):
        assert (bank.send(a=1, b="not a number", c=3), bank.amounts()) == (None, [1])
        assert [item["replayed"] for item in bank.send(a=1, b=2, c=3)] == [True, False, False]

    def test_overlapping_batches_pay_each_item_once(self, bank):
        items = [(f"item{n}", n) for n in range(8)]
        with ThreadPoolExecutor() as pool:
            one, other = pool.map(lambda order: bank.send(**dict(order)), [items, items[::-1]])
        assert [item["id"] for item in one] == [item["id"] for item in other][::-1]
        assert sorted(bank.amounts()) == list(range(8))


@pytest.mark.databases("postgresql")
def test_two_apps_on_one_database_keep_their_own_keys_and_tasks(cook, capsys):
    billing = cook("databases", "Two apps on one database")
    shop = cook("databases", "Two apps on one database", ("billing", "shop"))
    answers = [app.post("/payments", {"amount": 5}) for app in (billing, shop, billing, shop)]
    assert [answer.json["id"] for answer in answers] == [1, 2, 1, 2]

    for payment_id, app in enumerate((billing, shop), 1):
        with app.app.app_context():
            app.names["notify"].defer(payment_id)
            app.db.session.commit()
    assert (run_tasks(shop.app), capsys.readouterr().out) == (1, "shop 2\n")
    assert (run_tasks(billing.app), capsys.readouterr().out) == (1, "billing 1\n")


def test_json_rpc(cook):
    bank = cook("recipes", "JSON-RPC and GraphQL")

    def pay(amount, key, call_id, payee=1):
        params = {"amount": amount, "id": payee}
        call = {"jsonrpc": "2.0", "method": "pay", "params": params, "id": call_id}
        return bank.post("/rpc", call, key)

    first, retry = pay(900, "a", 1), pay(900, "a", 2)
    assert (first.json["id"], retry.json, is_replay(retry)) == (1, first.json | {"id": 2}, True)
    assert pay(901, "a", 3).status_code == pay(900, "a", 3, payee=2).status_code == 422

    failed = pay(200, "b", 4)
    assert (failed.status_code, failed.json["error"]["code"], bank.amounts()) == (200, 1, [900])
    bank.sql("UPDATE payment SET amount = 0")
    assert ("result" in pay(200, "b", 5).json, bank.amounts()) == (True, [0, 200])
