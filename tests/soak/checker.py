"""Compares what was asked, what was answered, what the cases say and what the ledger holds."""

import json
from collections import Counter
from typing import NamedTuple

from tests.soak.plan import Posting

DOUBLED = "doubled"
RAN_TWICE = "ran twice"
LOST = "acknowledged and lost"
STUCK = "stuck"
TWO_SUCCESSES = "two different successes"
WRONG_ENTRY = "entry that nobody was told of"
WRONG_BALANCE = "wrong balance"
WRONG_ANSWER = "answer outside the contract"
NEEDLESS_CASE = "needless case"
WRONG_CASE = "wrong case"


class Violation(NamedTuple):
    kind: str
    detail: str


def check(operations, ledger, cases, strikes, visits):
    entries = {entry.receipt: entry for entry in ledger.entries}
    yield from _check_entries(operations, cases, entries)
    yield from _check_balances(entries, ledger.balances)
    keys_with_a_case = {case.operation.key for case in cases}
    for operation in operations:
        yield from _check_ending(operation, has_case=operation.key in keys_with_a_case)
        yield from _check_successes(operation, entries, strikes)
        yield from _check_other_answers(operation)
        yield from _check_runs(operation, visits[operation.key])
    for case in cases:
        yield from _check_case(case, entries)


def _check_entries(operations, cases, entries):
    told_of = {receipt for case in cases for receipt in case.receipts}
    for operation in operations:
        for answer in operation.successes:
            told_of.update(json.loads(answer.body)["receipts"])
    for receipt in entries.keys() - told_of:
        yield Violation(WRONG_ENTRY, f"{_posting(entries[receipt])} has the receipt {receipt}")
    for posting, count in Counter(map(_posting, entries.values())).items():
        if count > 1:
            yield Violation(DOUBLED, f"{posting} was written {count} times")


def _check_balances(entries, balances):
    expected = Counter()
    for posting in set(map(_posting, entries.values())):
        expected[posting.account] += posting.amount
    for account, balance in balances.items():
        if balance != expected[account]:
            yield Violation(WRONG_BALANCE, f"{account} holds {balance}, not {expected[account]}")


def _check_ending(operation, *, has_case):
    statuses = [answer.status for answer in operation.answers[-5:]]
    if operation.given_up or not any(answer.is_final for answer in operation.answers):
        yield Violation(STUCK, f"{operation.name} was last answered {statuses}")
    elif operation.ended_unknown != has_case:
        listed = "listed" if has_case else "not listed"
        yield Violation(WRONG_CASE, f"{operation.name} is {listed}, and was answered {statuses}")


def _check_successes(operation, entries, strikes):
    name = operation.name
    # A view that ends during an outage answers though nothing is stored. Its receipts must hold.
    lasting = {
        answer.body
        for answer in operation.successes
        if not any(strike.is_outage_that_met(answer) for strike in strikes)
    }
    if len(lasting) > 1:
        yield Violation(TWO_SUCCESSES, f"{name} was answered {sorted(lasting)}")
    for body in operation.different_successes:
        for posting, receipt in zip(operation.postings, json.loads(body)["receipts"], strict=True):
            if _posting(entries.get(receipt)) != posting:
                yield Violation(LOST, f"{name} was given the receipt {receipt}")


def _check_other_answers(operation):
    for answer in operation.answers:
        if not _is_in_contract(answer, operation):
            said = f"{answer.status} {answer.body!r}"
            yield Violation(WRONG_ANSWER, f"{operation.name} was answered {said}")


def _is_in_contract(answer, operation):
    if answer.is_unknown:
        return operation.may_leave_a_case and not answer.is_retryable
    if answer.status == 500 and answer.database_failed:
        return operation.may_leave_a_case  # A 503 would invite a retry, after a write that stands.
    if answer.status == 500:
        return answer.has_raised or not answer.from_app
    return answer.status is None or answer.succeeded or answer.is_retryable


def _check_runs(operation, visits):
    runs = sum(visit.has_run for visit in visits)
    if operation.runs_at_most_once and runs > 1:
        yield Violation(RAN_TWICE, f"{operation.name} entered its view {runs} times")


def _check_case(case, entries):
    operation, name = case.operation, case.operation.name
    has_reason = case.receipts or case.is_in_doubt or operation.runs_at_most_once
    if not (operation.may_leave_a_case and has_reason):
        yield Violation(NEEDLESS_CASE, f"{name} has a case, with the receipts {case.receipts}")
    if operation.has_recover and len(case.receipts) == len(operation.postings):
        yield Violation(NEEDLESS_CASE, f"{name} made its last commit, and was not recovered")
    for receipt in case.receipts:
        if _posting(entries.get(receipt)) not in operation.postings:
            yield Violation(WRONG_CASE, f"{name} is said to have committed {receipt}")
    answer = case.answer_to_its_writer(entries)
    if answer and answer.is_retryable:
        yield Violation(WRONG_ANSWER, f"{name} left a case, and was told to retry")


def _posting(entry):
    return entry and Posting(entry.reference, entry.account, entry.amount)
