"""The search says what is known of a key, and no more."""

import re

import pytest

from flask_idem import idempotent
from tests.console.desk import heading, link, words
from tests.support.bank import KEY, THREE, Gate
from tests.tasks.test_keys import in_context

pytestmark = pytest.mark.databases(*THREE)
once = pytest.mark.databases("sqlite")


@pytest.fixture
def paid(desk, bank):
    """`acme` and `7` together, and `ann` alone, have each paid under the usual key."""
    desk.is_broken = False
    bank.app.post("/tenants")(idempotent(scope=lambda: ("acme", 7))(lambda: bank.pay()))
    assert bank.post("/tenants").status_code == bank.post().status_code == 201


@pytest.mark.any_session
def test_a_caller_of_several_parts_is_found_only_whole(desk, paid):
    found = desk.search("acme\r\n7")
    assert (heading(found), '{"id":1}' in words(found)) == ("Completed", True)
    assert "Searched for" in words(found)
    assert heading(desk.search("acme")) == "No record"


@once
@pytest.mark.parametrize(
    ("caller", "key"),
    [
        ("ann", f"{KEY} "),
        (" ann\t", KEY),
        ('"ann"', f'"{KEY}"'),
        ("\u201cann\u201d", f"\xa0'{KEY}'\u200b"),
        ("acme \r\n\r\n 7", KEY),
        ("acme, 7", KEY),
        ("('acme', 7)", KEY),
        ('["acme", "7"]', KEY),
    ],
)
def test_pasted_text_is_found_and_the_page_says_what_matched(desk, paid, caller, key):
    page = desk.search(caller, key)
    sender = "ann" if "ann" in caller else "acme 7"
    assert heading(page) == "Completed"
    assert f"This is what did: the key {KEY} sent by {sender}" in words(page)


@once
def test_the_exact_text_comes_first(desk, bank):
    desk.open_case(caller="'ann'", key=f"'{KEY}'")
    desk.is_broken = False
    bank.post()
    assert heading(desk.search("'ann'", f"'{KEY}'")) == "Not known"


@once
def test_the_key_is_in_no_address_and_another_session_cannot_open_the_search(desk, paid):
    page = desk.search("ann")
    for address in [page.request.url, *re.findall(r'(?:href|action)="(.*?)"', page.text)]:
        assert KEY not in address
    assert heading(desk.client.get(page.request.url)) == "Completed"
    for address in (page.request.url, page.request.url[:-9] + "é"):
        other = desk.bank.app.test_client().get(address)
        assert ("another session" in other.text, KEY in other.text) == (True, False)


@once
def test_a_search_too_long_for_an_address_is_answered_at_once(desk):
    page = desk.search("ann", "k" * 5000)
    assert (heading(page), page.history) == ("No record", ())


@once
@pytest.mark.parametrize(("caller", "key"), [("", KEY), ("ann", " "), ("*", KEY), ("a\n*", KEY)])
def test_a_faulty_search_is_shown_again_as_it_was_typed(desk, caller, key):
    page = desk.search(caller, key)
    assert page.status_code == 400
    assert f"\n{caller}</textarea>" in page.text
    assert f'name="key" value="{key}"' in page.text
    assert "rase" not in words(page)


def test_finding_nothing_proves_nothing(desk, bank, paid):
    bank.sql("UPDATE idempotency_records SET expires_at = 1")
    page = desk.search("ann")
    assert (heading(page), "Status201" in words(page)) == ("Expired", True)

    bank.cli("sweep")
    page = desk.search("ann")
    assert heading(page) == "No record"
    assert "This does not show that it did not go through" in words(page)
    assert "never sent" not in page.text


def test_a_freed_key_shows_its_history(desk):
    case = desk.open_case()
    assert link(desk.search("ann"), "Open its case") == desk.root + case
    desk.act(case, "free", reason="Reversed the charge")
    page = words(desk.search("ann ", f'"{KEY}"'))
    assert "This key has been used. Freed by Olga" in page
    assert "Reversed the charge" in page
    assert "Reversed the charge" not in words(desk.search("ann", KEY + "0"))


def test_a_stored_refusal_has_its_status_in_the_heading(desk, bank):
    bank.route("/declined")(lambda: (bank.pay()[0], 402))
    bank.post("/declined")
    assert heading(desk.search("ann")) == "Refused with 402"


def test_a_discarded_payout_is_not_called_completed(desk):
    desk.add_payouts()
    case = desk.open_case("/payouts")
    desk.act(case, "discard", confirmed="on")
    for page, level in ((desk.search("ann"), 2), (desk.get(case), 1)):
        assert heading(page, level) == "Discarded"
        assert "ompleted" not in page.text


def test_a_refunded_payout_names_the_task_that_undoes_it(desk, bank):
    desk.add_payouts(is_refunded=True)
    case = desk.open_case("/payouts")
    assert heading(desk.search("ann")) == "Gave up"
    for page in (desk.search("ann"), desk.get(case)):
        assert "The task refund was queued to undo" in words(page)
        assert "taken effect" not in words(page)
    assert "refund waiting" in words(desk.client.get(link(page, "queued tasks")))
    assert "confirmed" not in page.text  # Its hold does not stay.

    bank.work()
    in_context(bank, bank.task(lambda: None, name="refund_fee").defer)
    assert "No task matches" in words(desk.client.get(link(page, "queued tasks")))


def test_a_running_request(desk, bank):
    gate = Gate()
    bank.route("/slow")(lambda: gate.wait() or {})
    with gate.holding(lambda: bank.post("/slow")):
        assert heading(desk.search("ann")) == "Running"


@once
def test_no_page_says_tuple_and_the_search_explains_the_caller(desk):
    for path in ("/", "/cases", "/tasks", "/history", "/search", desk.open_case()):
        assert "tuple" not in desk.get(path).text
    assert "customer or API client, such as 42" in words(desk.get("/search"))
