"""Compares what was asked, what was answered and what the ledger holds."""

import json
from collections import Counter, defaultdict
from typing import NamedTuple

DOUBLED = "doubled"
LOST = "acknowledged and lost"
STUCK = "stuck"
TWO_SUCCESSES = "two different successes"
WRONG_ENTRY = "entry that nobody asked for"
WRONG_BALANCE = "wrong balance"
WRONG_ANSWER = "answer outside the contract"

RETRYABLE = (None, 409, 503)


class Violation(NamedTuple):
    kind: str
    detail: str


def check(operations, ledger):
    asked_for = {posting for operation in operations for posting in operation.postings}
    receipts = defaultdict(list)
    for entry in ledger.entries:
        receipts[entry.reference, entry.account, entry.amount].append(entry.receipt)

    for posting, written in receipts.items():
        if posting not in asked_for:
            yield Violation(WRONG_ENTRY, f"{posting}")
        if len(written) > 1:
            yield Violation(DOUBLED, f"{posting} has the receipts {written}")
    for operation in operations:
        yield from _check_answers(operation, receipts)
    yield from _check_balances(asked_for, ledger.balances)


def _check_answers(operation, receipts):
    name = f"{operation.path} {operation.key}"
    if operation.given_up or not operation.successes:
        statuses = [answer.status for answer in operation.answers[-5:]]
        yield Violation(STUCK, f"{name} was last answered {statuses}")

    bodies = {answer.body for answer in operation.successes}
    if len(bodies) > 1:
        yield Violation(TWO_SUCCESSES, f"{name} was answered {sorted(bodies)}")
    for body in bodies:
        for posting, receipt in zip(operation.postings, json.loads(body)["receipts"], strict=True):
            if receipt not in receipts.get(posting, ()):
                yield Violation(LOST, f"{name} was given the receipt {receipt}")

    for answer in operation.answers:
        excused = answer.status == 500 and (answer.asked_to_raise or not answer.from_app)
        if not (answer.succeeded or answer.status in RETRYABLE or excused):
            yield Violation(WRONG_ANSWER, f"{name} was answered {answer.status} {answer.body!r}")


def _check_balances(asked_for, balances):
    expected = Counter()
    for posting in asked_for:
        expected[posting.account] += posting.amount
    for account, balance in balances.items():
        if balance != expected[account]:
            yield Violation(WRONG_BALANCE, f"{account} holds {balance}, not {expected[account]}")
