"""A case tells someone who was not there which work it is, and how far that got."""

import json
from contextlib import closing
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest
from cryptography.fernet import Fernet
from flask import abort

from flask_idem import GiveUp, UsageError, attempt
from tests.support.bank import THREE, Bank, Gate
from tests.support.proxy import Proxy
from tests.tasks.test_keys import in_context

pytestmark = pytest.mark.databases(*THREE)

TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"
TRACED = [("Traceparent", f"00-{TRACE}-00f067aa0ba902b7-01")]


def cases_of(bank, **which):
    with bank.app.app_context():
        return bank.idem.cases(**which)


def fail():
    raise ConnectionError("postgresql://ann:hunter2@db")


@pytest.mark.parametrize("is_handled", [False, True])
def test_a_case_has_the_facts_of_its_request(make_bank, is_handled):
    bank = make_bank(TESTING=False)
    if is_handled:
        bank.app.errorhandler(ConnectionError)(lambda _: ({}, 502))

    @bank.route("/wallets/<int:wallet>/<token>")
    def view(wallet, token):
        attempt.step("hold", lambda: {"amount": Decimal("1.10")})
        attempt.note(invoice="F-7")
        bank.pay()
        attempt.note(due=Decimal(3))
        fail()

    bank.post("/wallets/7/t0ken", headers=TRACED)
    (case,) = cases_of(bank)
    assert (case.caller, case.route_arguments, case.trace_id) == (("ann",), {"wallet": 7}, TRACE)
    assert case.results == {"hold": {"amount": Decimal("1.10")}}
    assert case.notes == {"invoice": "F-7", "due": Decimal(3)}
    place = f"{__file__}:{fail.__code__.co_firstlineno + 1}"
    assert (case.error, case.error_place) == ("ConnectionError", place)
    assert abs(case.began_at - datetime.now(UTC)) < timedelta(minutes=5)
    assert not any(secret in bank.stored_bytes() for secret in (b"hunter2", b"t0ken"))
    shown = bank.cli("show", "--id", case.id).output
    assert all(text in shown for text in ("F-7", TRACE, place, "1.10", case.revision))


@pytest.mark.parametrize("mode", [{"atomic": False}, {"atomic": True}])
def test_the_error_reaches_a_case_that_was_written_before_it(make_bank, mode):
    bank = make_bank(TESTING=False, IDEMPOTENCY_RESUME_SECONDS=1)

    @bank.route(**mode)
    def view():
        if mode["atomic"]:
            attempt.step("hold", dict)
        attempt.note(invoice=7)
        fail()

    bank.post()
    bank.sql("UPDATE idempotency_records SET written_at = written_at - 2000")
    (case,) = cases_of(bank)
    assert (case.error, case.notes) == ("ConnectionError", {"invoice": 7})
    bank.post()
    assert cases_of(bank) == [case], "A retry that fails in the same way must not hide the case."


def test_a_failed_task_has_facts_and_is_shown_by_its_id(bank):
    @bank.task
    def pay_out(amount):
        attempt.note(provider="acme")
        raise GiveUp("The account is closed.")

    bank.route("/<int:wallet>", commit=True)(lambda wallet: pay_out.defer(5) or {})
    bank.post("/7", headers=TRACED), bank.work()
    (case,) = cases_of(bank)
    assert (case.notes, case.trace_id) == ({"provider": "acme"}, TRACE)
    assert (case.route_arguments, case.error_place.startswith(__file__)) == ({"wallet": 7}, True)
    shown = json.loads(bank.cli("show", "--id", case.id, "--json").stdout)
    assert (shown["error"], shown["arguments"]) == ("GiveUp: The account is closed.", [[5], {}])
    assert f"resolve {case.id} --revision {case.revision} --discard" in shown["to_discard"]


def test_the_time_of_a_case_is_when_it_became_one(make_bank):
    bank = make_bank(IDEMPOTENCY_RESUME_SECONDS=3600)
    in_context(bank, bank.task(fail, retries=0).defer)
    bank.route()(lambda: attempt.step("hold", dict) or abort(502))
    bank.post()
    bank.sql("UPDATE idempotency_tasks SET created_at = created_at - 864e5")
    bank.sql("UPDATE idempotency_records SET written_at = written_at - 3601e3")
    bank.work()
    recently = datetime.now(UTC) - timedelta(minutes=10)
    kinds = [case.kind for case in cases_of(bank, since=recently)]
    assert (kinds, cases_of(bank, until=recently)) == (["unfinished steps", "failed task"], [])


@pytest.mark.databases("sqlite")
def test_facts_are_under_secrets_encryption_and_erase(make_bank):
    bank = make_bank(IDEMPOTENCY_ENCRYPTION_KEYS=[Fernet.generate_key().decode()])

    @bank.route("/<int:pin>/<int:card>", secrets=["pin"])
    def view(pin, card):
        with pytest.raises(UsageError, match="pin"):
            attempt.note(pin=pin)
        attempt.note(name="Ann Smith")
        return bank.pay() and abort(502)

    bank.post("/1234/7")
    (case,) = cases_of(bank)
    assert (case.route_arguments, case.notes) == ({"card": 7}, {"name": "Ann Smith"})
    assert b"Smith" not in bank.stored_bytes()
    in_context(bank, bank.idem.erase, "ann")
    ((payload,),) = bank.sql("SELECT payload FROM idempotency_records")
    assert (cases_of(bank), bytes(payload)[2:]) == ([], b"discarded")


@pytest.mark.databases("sqlite")
def test_notes_have_a_limit_and_stay_text_in_a_terminal(bank):
    @bank.route("/<int:huge>")
    def view(huge):
        attempt.note(text="\x1b[2J\u202e\ud800")
        for wrong in ("x" * 4096, object()):
            with pytest.raises(UsageError, match="note"):
                attempt.note(more=wrong)
        return bank.pay() and abort(502)

    bank.post(f"/{10**30}", headers=[("Traceparent", "\x1b[2J")])
    (case,) = cases_of(bank)
    assert (case.notes, case.trace_id) == ({"text": "\x1b[2J\u202e\ud800"}, None)
    shown = bank.cli("show", "--id", case.id, color=True).output
    assert "2J" in shown
    assert "\x1b" not in shown
    assert "\u202e" not in shown


def test_the_error_of_an_attempt_that_lost_its_lease_does_not_stop_its_successor(make_bank):
    bank, first, second = make_bank(TESTING=False), Gate(), Gate()
    gates = [second, first]

    @bank.route()
    def view():
        attempt.step("hold", dict)
        (gate := gates.pop()).wait()
        return fail() if gate is first else bank.pay()

    with first.holding(bank.post) as frozen:
        bank.lapse_reservations()
        with second.holding(bank.post) as successor:
            first.open(), frozen.result()
    assert (successor.result().status_code, bank.amounts()) == (201, [5])


@pytest.mark.databases("psycopg2", "mariadb")
def test_an_error_does_not_replace_a_step_whose_reply_was_lost(database_url):
    def lose_a_reply(moment, sql):
        if in_second_step and (moment, sql.strip()) == ("after", "COMMIT"):
            in_second_step.clear()
            raise ConnectionError

    def second():
        bank.add(2)
        in_second_step.extend([True] * (bank.runs == 1))

    with Proxy(database_url) as proxy, closing(Bank(proxy.url, TESTING=False)) as bank:
        in_second_step = []

        @bank.route()
        def view():
            attempt.step("first", lambda: bank.add(1) and None)
            return attempt.step("second", second) or {}

        with proxy.watching(lose_a_reply):
            assert bank.post().status_code >= 500
        assert (bank.post().status_code, bank.amounts()) == (200, [1, 2])


def test_notes_reach_a_case_that_was_opened_before_the_view(bank):
    @bank.route(atomic=False)
    def view():
        attempt.note(self="early"), bank.pay()
        assert b"early" in bank.stored_bytes()
        attempt.note(invoice=7)
        return {}, 502

    bank.post()
    assert cases_of(bank)[0].notes == {"self": "early", "invoice": 7}
