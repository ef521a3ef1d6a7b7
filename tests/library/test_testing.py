"""`flask_idem.testing`, used as an app's own tests would use it: under pytest-flask."""

import io
import threading

import pytest

from flask_idem import attempt, policies
from flask_idem.testing import check_endpoint, expire_keys
from tests.support.bank import BODY, EVERYWHERE

pytestmark = pytest.mark.databases("sqlite")


@pytest.fixture
def app(bank):
    return bank.app


def check(client, **options):
    return check_endpoint(client, "/pay", json=BODY, headers={"Caller": "ann"}, **options)


@pytest.mark.databases(*EVERYWHERE)
@pytest.mark.parametrize("policy", [policies.OPERATOR, policies.WALLET], ids=lambda p: p.name)
def test_a_sound_endpoint(bank, client, policy):
    bank.route(policy=policy)(bank.pay)
    bank.add(1)
    report = check(client)
    assert "wrote to: payment" in str(report)
    assert (report.response.status_code, bank.amounts()) == (201, [1, 5])


def test_uploads_queries_and_a_changed_request_of_ones_own(bank, client):
    bank.route()(bank.pay)
    upload = {"data": {"file": (io.BytesIO(b"text"), "a.txt")}, "query_string": {"a": 1}}
    check_endpoint(client, "/pay", headers={"Caller": "ann"}, **upload)
    check(client, changed={"json": {}, "headers": {"Caller": "ann"}})
    assert bank.amounts() == [5, 5]


def test_a_catch_all_handler_does_not_hide_a_mistake(bank, client, caplog):
    bank.app.register_error_handler(Exception, lambda _: ("", 500))
    bank.route()(lambda: bank.add() and {})
    with pytest.raises(AssertionError, match="uncommitted"):
        check(client)
    assert "uncommitted" in caplog.text


def test_steps_and_atomic_false_are_explained(bank, client):
    bank.route()(lambda: attempt.step("pay", bank.pay)[0])
    bank.route("/unsafe", atomic=False)(bank.pay)
    assert "writes of its steps" in str(check(client))
    assert "atomic=False" in str(check_endpoint(client, "/unsafe", headers={"Caller": "ann"}))


def insert(bank):
    bank.sql("INSERT INTO payment (amount) VALUES (1)")


def insert_in_a_thread(bank):
    thread = threading.Thread(target=insert, args=[bank])
    thread.start()
    thread.join()


@pytest.mark.parametrize("testing", [True, False])
@pytest.mark.parametrize(
    ("mistake", "explanation"),
    [
        (insert, "would escape the request's transaction"),
        (insert_in_a_thread, "a write to payment escaped"),
        (lambda bank: bank.add() and None, "uncommitted"),
        (lambda bank: ("no such player", 404), "should succeed, but it got 404"),
    ],
)
def test_mistakes_are_explained(bank, client, mistake, explanation, testing):
    bank.app.testing = testing
    bank.route()(lambda: mistake(bank) or {})
    with pytest.raises(AssertionError, match=explanation):
        check(client)


def test_a_write_that_is_meant_to_repeat_can_be_ignored(bank, client):
    bank.app.after_request(lambda response: bank.pay() and response)
    bank.route()(dict)
    with pytest.raises(AssertionError, match="a replay wrote to payment"):
        check(client)
    assert check(client, ignore_tables=["payment"]).response.status_code == 200


def test_an_unprotected_endpoint(bank, client):
    bank.app.post("/pay")(lambda: bank.pay())
    with pytest.raises(AssertionError, match="not protected"):
        check(client)


@pytest.mark.databases(*EVERYWHERE)
def test_expire_keys(bank, app):
    bank.route()(bank.pay)
    bank.post()
    assert expire_keys(app) == 1
    assert bank.post().json == {"id": 2}
