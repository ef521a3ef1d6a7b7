"""What the pages show, and what they make of bad input."""

import re

import pytest

from flask_idem import attempt
from flask_idem.console import listings
from tests.console.desk import Desk, link, words
from tests.support.bank import KEY, THREE, Gate

pytestmark = [pytest.mark.any_session, pytest.mark.databases(*THREE)]


def test_the_overview_says_whether_a_person_is_needed(desk, bank):
    desk.defer("ann")
    assert "Nothing needs a person" in words(desk.get("/"))

    bank.sql("UPDATE idempotency_tasks SET due_at = due_at - 3 * 3600 * 1000")
    page = desk.get("/")
    assert "Nothing needs" not in words(page)
    assert "A task has been due for 3 hours" in words(page)

    desk.open_case()
    page = desk.get("/")
    assert "1 case is open" in words(page)
    assert "send_receipt waiting 1 3 hours" in words(page)
    for name in ("POST /pay", "send_receipt"):
        assert "ann" in words(desk.client.get(link(page, name)))


def test_the_overview_reports_a_task_that_hangs(desk, bank):
    gate = Gate()
    hang = bank.task(lambda: gate.wait(), name="hang")
    with bank.app.app_context():
        hang.defer()
        bank.session.commit()
    with gate.holding(bank.work):
        assert "hang running" in words(desk.get("/tasks"))
        bank.sql("UPDATE idempotency_tasks SET error = 'overdue'")
        assert "1 task has been running for too long" in words(desk.get("/"))


def test_a_case_shows_what_settles_it(bank):
    desk = Desk(bank)

    @bank.route("/loans/<int:loan>")
    def lend(loan):
        attempt.note(invoice="INV-7")
        attempt.step("hold", lambda: bank.add() and {"held": 5})
        bank.pay()
        raise ConnectionError("password=hunter2")

    page = words(desk.get(desk.open_case("/loans/42")))
    (case,) = desk.ask("cases")
    facts = ["loan = 42", 'invoice = "INV-7"', 'hold returned {"held": 5}', "new row with key 2"]
    for fact in [*facts, "ConnectionError", case.error_place, *case.actions.values()]:
        assert fact in page
    assert "hunter2" not in page


def test_cases_are_filtered_and_paged(desk, monkeypatch):
    monkeypatch.setattr(listings, "PAGE_SIZE", 2)
    own = [desk.open_case(key=f"{KEY}{n}", caller="a&b c") for n in range(4)]
    other, task = desk.open_case("/wallets/1/pay", caller="bob"), desk.fail_task()

    def listed(**query):
        page, found = desk.get("/cases", **query), []
        while True:
            found += re.findall(r"/cases/\w+", page.text)
            if not (following := link(page, "Next page")):
                return found
            page = desk.get("/cases" + following)
            assert link(page, "First page")

    assert listed() == listed(since="2020-01-01T09:00", kind="") == [*own, other, task]
    assert listed(caller="a&b c\r\n") == listed(route="POST /pay") == own
    assert listed(caller=' "a&b c" ') == own
    assert listed(route=" PAY") == [*own, other]
    assert listed(route="%") == listed(route="p_y") == []
    assert listed(kind="failed task") == [task]
    assert listed(until="2020-01-01") == []


def test_tasks_and_history_are_paged(desk, bank, monkeypatch):
    monkeypatch.setattr(listings, "PAGE_SIZE", 1)
    for caller in ("ann", "bob"):
        desk.act(desk.open_case(caller=caller), "free", reason=f"For {caller}")
    desk.is_broken = False
    bank.post(caller="bob")
    desk.is_broken = True
    desk.ask("erase", "bob", by="Dana")
    desk.defer("first", "second")
    bank.work()

    for path, expected in {
        "/tasks": ["retrying Try 1, last error TimeoutError"] * 2,
        "/history": ["Erased Dana not given the sender", "For bob", "For ann"],
    }.items():
        query = ""
        for text in expected:
            page = desk.get(path + query)
            assert text in words(page)
            query = link(page, "Next page")
        assert query is None
    assert "For ann" in words(desk.get("/history", caller="ann"))
    assert "send_receipt retrying" in words(desk.get("/tasks", name="Receipt "))
    assert "No task matches" in words(desk.get("/tasks", name="another"))


def test_the_list_tells_the_cases_of_one_route_apart(desk):
    desk.open_case("/wallets/17/pay", json={"memo": "June's rent" + "!" * 3000})
    desk.fail_task("bea@example.com")
    page = words(desk.get("/cases"))
    for detail in ("wallet = 17", "memo = \"June's rent", '"bea@example.com"'):
        assert detail in page
    assert "!" * 100 not in page


def test_a_trailing_slash_changes_nothing(desk):
    for path in ("/cases", desk.open_case(), "/tasks", "/search", "/history"):
        assert words(desk.get(path + "/")) == words(desk.get(path))


@pytest.mark.parametrize(
    ("path", "typed", "advice"),
    [
        ("/history", {"id": "9f3a"}, "Give the whole id"),
        ("/history", {"caller": "*"}, "Only a whole caller"),
        ("/cases", {"caller": "acme\n*", "route": "pay"}, "Only a whole caller"),
    ],
)
def test_a_faulty_filter_is_shown_again_as_it_was_typed(desk, path, typed, advice):
    page = desk.get(path, **typed)
    assert (page.status_code, advice in words(page)) == (400, True)
    assert "rase each" not in page.text
    for text in typed.values():
        assert f'value="{text}"' in page.text or f"\n{text}</textarea>" in page.text


def test_a_short_id_in_the_address_leads_to_a_form(desk):
    page = desk.client.get(desk.root + "/cases/9f3a", follow_redirects=True)
    assert 'name="id" value="9f3a"' in page.text


def test_bad_queries_get_400_and_odd_ones_find_nothing(desk):
    desk.open_case()
    assert desk.get("/cases/" + "0" * 64).status_code == 404
    for query in [
        "/cases?since=yesterday",
        "/cases?until=2027-13-01",
        "/cases?kind=odd",
        "/cases?route=%00",
        "/cases?route=" + "x" * 5000,
        "/cases?caller=%00",
        "/cases?after=1",
        "/cases?after=" + "9" * 30 + "-" + "0" * 64,
        "/tasks?name=%00",
        "/tasks?after=x",
        "/history?id=x",
        "/history?after=-1",
        "/history?after=" + "9" * 30,
    ]:
        page = desk.get(query)
        assert (page.status_code, "That cannot be used" in page.text) == (400, True), query
    for query in [
        "/cases?until=0001-01-01T00:00%2B14:00",
        "/cases?since=9999-12-31T23:59-12:00",
        "/cases?route=%ff%ed%a0%80%f0%9f%92%b8",
        "/cases?after=" + "9" * 18 + "-" + "0" * 64,
        "/tasks?name=%f0%9f%92%b8&after=" + "9" * 18 + "-" + "0" * 64,
        "/history?after=" + "9" * 18,
    ]:
        page = desk.get(query)
        assert (page.status_code, "<table" in page.text) == (200, False), query
