"""Settling a case through its forms."""

import re
from datetime import timedelta

import pytest

from tests.console.desk import Desk, forms_of, heading, link, words
from tests.support.bank import THREE, UNKNOWN, in_parallel, is_replay, problem

pytestmark = [pytest.mark.any_session, pytest.mark.databases(*THREE)]
once = pytest.mark.databases("sqlite")


def test_a_freed_case_runs_again_and_the_history_says_who_freed_it(desk, bank):
    case = desk.open_case()
    answer = desk.post(case, desk.form(case, "free") | {"reason": "Reversed it\r\nby hand"})
    assert (answer.status_code, answer.location) == (303, desk.root + case)
    assert "Freed by Olga" in words(desk.get(case))
    (entry,) = desk.ask("history")
    assert (entry.action, entry.by, entry.reason) == ("free", "Olga", "Reversed it\nby hand")

    desk.is_broken = False
    assert bank.post().json == {"id": 2}


def test_a_supplied_answer_is_replayed_as_it_was_typed(desk, bank):
    body = '{"amount": 10.10, "big": 12345678901234567890.123, "name": "Zoë"}'
    headers = "Location: /payments/1\r\n\r\nX-Note:by hand\r\n"
    page = desk.act(desk.open_case(), "answer", status="201", body=body, headers=headers)
    assert "Answered with 201 by Olga" in words(page)

    retry = bank.post()
    assert is_replay(retry)
    assert (retry.status_code, retry.text, retry.location) == (201, body, "/payments/1")
    assert "201, supplied by an operator" in words(desk.search("ann"))


@pytest.mark.parametrize(("action", "sent"), [("free", ["ann@example.com"]), ("discard", [])])
def test_a_failed_task_is_tried_again_or_discarded(desk, bank, action, sent):
    case = desk.fail_task()
    assert "GiveUp: No mailbox ann@example.com" in words(desk.get(case))
    assert desk.act(case, action).status_code == 200
    desk.is_broken = False
    bank.work()
    assert (desk.sent, desk.ask("cases")) == (sent, [])


@pytest.mark.parametrize(("action", "amounts"), [("free", [5]), ("discard", [])])
def test_a_waiting_task_is_run_or_cancelled(desk, bank, action, amounts):
    pay = bank.task(lambda: bank.add() and None, name="pay")
    with bank.app.app_context():
        pay.using(delay=timedelta(days=1)).defer()
        bank.session.commit()
    page = desk.get("/tasks")
    (form,) = [each for each in forms_of(page) if "revision" in each]
    path = re.search(r'method="post" action=".*(/cases/.*?)"', page.text)[1]
    sent = desk.post(path, form | {"action": action, "reason": "Asked to."}, follow_redirects=True)
    bank.work()
    assert (sent.status_code, bank.amounts(), bank.count("tasks")) == (200, amounts, 0)
    assert len(desk.ask("history")) == 1


def test_a_freed_task_is_called_queued_until_it_fails_again_or_finishes(desk, bank):
    case = desk.fail_task()
    assert "failed again" not in words(desk.get(case))
    page = desk.act(case, "free")
    assert (heading(page, 1), "notice good" in page.text) == ("Queued", False)
    assert "send_receipt retrying" in words(desk.client.get(link(page, "the task")))

    bank.work()
    assert re.search("Freed by Olga at .* UTC, and it failed again", words(desk.get(case)))
    desk.is_broken = False
    desk.act(case, "free")
    bank.work()
    assert heading(desk.get(case), 1) == "Completed"


def test_discarding_a_task_with_finished_steps_needs_a_confirmation(desk):
    desk.add_payouts()
    case = desk.open_case("/payouts")
    assert "Its finished steps stay, and nothing will undo them: hold." in words(desk.get(case))
    page = desk.act(case, "discard")
    assert (page.status_code, "Checked the ledger</textarea>" in page.text) == (400, True)
    assert len(desk.ask("cases")) == 1
    assert heading(desk.act(case, "discard", confirmed="on"), 1) == "Discarded"


@once
def test_an_answer_may_be_longer_than_the_app_lets_its_clients_send(make_bank):
    desk = Desk(bank := make_bank(MAX_CONTENT_LENGTH=64 * 1024))
    case, body = desk.open_case(), f'"{"x" * 100_000}"'
    page = desk.act(case, "answer", status="201", body=body * 6)
    assert (page.status_code, "Go back to your text" in words(page)) == (413, True)
    desk.act(case, "answer", status="201", body=body)
    assert bank.post().text == body
    assert bank.post(key="other", json=body).status_code == 413


def test_simultaneous_clicks_act_once(desk, bank):
    case = desk.open_case()
    form, cookie = desk.form(case, "free"), desk.client.get_cookie("session").value

    def click(_):
        client = bank.app.test_client()
        client.set_cookie("session", cookie)
        return client.post(desk.root + case, data=form)

    first, *others = sorted(in_parallel(click, 4), key=lambda page: page.status_code)
    assert first.status_code == 303
    for page in others:
        assert page.status_code == 409
        assert "already closed" in words(page)
        assert "Freed by Olga" in words(page)
    assert len(desk.ask("history")) == 1


@pytest.mark.parametrize(
    "change", [{}, {"revision": ""}, {"action": "answer", "status": "200", "body": "{"}]
)
def test_a_stale_page_does_not_settle_a_later_case(desk, bank, change):
    case = desk.open_case()
    stale = desk.form(case, "free") | {"reason": "Decided long ago"} | change
    desk.act(case, "free")
    assert desk.open_case() == case

    page = desk.post(case, stale)
    assert page.status_code in (400, 409)
    assert "The case has changed since you read it" in words(page)
    assert "readonly>\nDecided long ago<" in page.text
    assert page.text.count("Decided long ago") == 1  # No form is filled in with it.
    assert problem(bank.post()) == UNKNOWN
    assert bank.amounts() == [5, 5]


@once
@pytest.mark.parametrize(
    ("field", "value", "advice"),
    [
        ("body", '{"id": 1,}', "not valid JSON"),
        ("body", '{"id": NaN}', "JSON has no NaN"),
        ("body", "-Infinity", "JSON has no -Infinity"),
        pytest.param("body", "[" * 100_000, "not valid JSON", id="deep"),
        ("status", "fine", "The status is a number"),
        ("status", "500", "from 200 to 499"),
        ("status", "204", "A 204 has no body"),
        ("headers", "Location /payments/1", "Name: value"),
        ("headers", "X-Name: Zoë", "in ASCII"),
        ("headers", "Link: a link: b\nlink: c", "only once"),
        ("reason", " ", "Give a reason"),
        pytest.param("reason", "x" * 1001, "at most 1,000 characters", id="long"),
    ],
)
def test_a_faulty_answer_shows_the_form_again_as_it_was_typed(desk, field, value, advice):
    case = desk.open_case()
    typed = {"status": "201", "body": "[17]", "headers": "A: b", "reason": "Paid"} | {field: value}
    page = desk.act(case, "answer", **typed)
    assert page.status_code in (400, 409)
    assert advice in words(page)
    assert f'value="{typed.pop("status")}"' in page.text
    for text in typed.values():
        assert " ".join(text.split()) in words(page)
    assert desk.ask("history") == []

    (form,) = [each for each in forms_of(page) if each["action"] == "answer"]
    assert desk.post(case, form | {"status": "204", "reason": "Paid"}).status_code == 303


@once
@pytest.mark.parametrize("action", ["discard", "delete", ""])
def test_an_action_that_is_not_offered_is_refused(desk, action):
    case = desk.open_case()
    assert [form["action"] for form in forms_of(desk.get(case))] == ["free", "answer"]
    page = desk.post(case, desk.form(case, "free") | {"action": action})
    assert "Nothing was changed" in words(page)
    assert len(desk.ask("cases")) == 1


@pytest.mark.parametrize("writes", [False, True])
def test_an_action_is_saved_when_authorize_has_used_the_session(bank, writes):
    def authorize():
        bank.session.query(bank.Payment).all()
        if writes:
            bank.add(0)
        return "Olga"

    desk = Desk(bank, authorize)
    assert "Freed by Olga" in words(desk.act(desk.open_case(), "free"))
    assert desk.ask("cases") == []
