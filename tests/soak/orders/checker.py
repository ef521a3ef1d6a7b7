"""Holds the shop's ledger against the answers, the provider's books and the work left."""

import json
from collections import Counter
from typing import NamedTuple

from tests.soak.checker import (
    DOUBLED,
    LOST,
    NEEDLESS_CASE,
    STUCK,
    WRONG_ANSWER,
    WRONG_CASE,
    Violation,
)
from tests.soak.orders import books
from tests.soak.orders.plan import (
    CANCELLED_EARLY,
    DEFERRED_PAYOUTS,
    LATE_ORDERS,
    MESSAGES,
    PAYOUT_MESSAGES,
    TOP_UP_MESSAGES,
)

NO_EFFECT = "committed task with no effect"
STRAY_EFFECT = "effect of a rolled-back task"
STILL_HELD = "funds still held"
WRONG_PAYMENT = "payment and ledger disagree"
NOT_REFUNDED = "refused and not refunded"
PAID_AND_REFUNDED = "paid and refunded"
STRAY_REFUND = "refund with no refusal"
LEFT_OVER = "work left over"


class Findings(NamedTuple):
    """What a soak has left behind, once its queue has drained."""

    entries: list
    #: These two hold a reference for each key that the provider was given.
    payments: list
    refusals: list
    cases: list
    stats: dict

    def references(self, kind):
        return {entry.reference for entry in self.entries if entry.kind == kind}

    def cases_of(self, checkout):
        return [case for case in self.cases if case.caller == (str(checkout.caller),)]


def check(plan, found):
    yield from _check_doubles(found)
    yield from _check_orders(plan, found)
    yield from _check_other_tasks(plan, found)
    yield from _check_payouts(
        found, {each.key for each in plan if each.trouble and found.cases_of(each)}
    )
    yield from _check_refunds(found)
    yield from _check_answers(plan, found)
    yield from _check_cases(plan, found)
    stopped = sum(bool(each.trouble and found.cases_of(each)) for each in plan)
    for name, allowed in {"waiting_tasks": 0, "unfinished_steps": stopped}.items():
        if found.stats[name] > allowed:
            yield Violation(LEFT_OVER, f"{name} is {found.stats[name]}")


def _check_doubles(found):
    effects = Counter((entry.kind, entry.reference) for entry in found.entries)
    effects.update(("payment", reference) for reference in found.payments)
    effects.update(("refusal", reference) for reference in found.refusals)
    for (kind, reference), count in effects.items():
        if count > 1:
            yield Violation(DOUBLED, f"{reference} has {count} of the kind {kind}")


def _check_orders(plan, found):
    # A task that follows the view's commit can be cut off from it. Then a case has to say so.
    cut_off = {
        checkout.key
        for checkout in plan
        if checkout.path == LATE_ORDERS and found.cases_of(checkout) and not checkout.successes
    }
    orders = [entry for entry in found.entries if entry.kind == books.ORDER]
    shipped = found.references(books.SHIPMENT)
    due = {
        each.receipt for each in orders if each.reference not in cut_off or each.receipt in shipped
    }
    yield from _compare(books.SHIPMENT, due, shipped)


def _check_other_tasks(plan, found):
    def keys(*paths):
        return {checkout.key for checkout in plan if checkout.path in paths}

    claims = found.references(books.CLAIM)
    prizes = {checkout.prize for checkout in plan if checkout.key in claims}
    yield from _compare(books.REWARD, prizes, found.references(books.REWARD))
    yield from _compare(books.TOP_UP, keys(TOP_UP_MESSAGES), found.references(books.TOP_UP))
    payouts = found.references(books.PAYOUT_REQUEST) | keys(PAYOUT_MESSAGES)
    held = found.references(books.HOLD) & keys(DEFERRED_PAYOUTS, PAYOUT_MESSAGES)
    cancelled = {each.key for each in plan if each.trouble and each.trouble >= CANCELLED_EARLY}
    yield from _compare(books.HOLD, payouts - (cancelled - held), held)


def _compare(kind, due, done):
    for reference in due - done:
        yield Violation(NO_EFFECT, f"{reference} has no {kind}")
    for reference in done - due:
        yield Violation(
            STRAY_EFFECT, f"{reference} has a {kind}, and nothing committed asks for it"
        )


def _check_payouts(found, stopped):
    """A payout that has stopped as a case is left to a person, but must not be refunded."""
    held, settled = found.references(books.HOLD) - stopped, found.references(books.SETTLEMENT)
    paid = set(found.payments) - stopped
    for reference in held - settled - found.references(books.REFUND) - set(found.refusals):
        yield Violation(STILL_HELD, f"{reference} was held, and neither settled nor refunded")
    for reference in (paid | settled) - (paid & settled & held):
        facts = {"held": held, "paid": paid, "settled": settled}
        only = " and ".join(fact for fact, references in facts.items() if reference in references)
        yield Violation(WRONG_PAYMENT, f"{reference} was only {only}")


def _check_refunds(found):
    refunded, paid = found.references(books.REFUND), set(found.payments)
    refused = set(found.refusals)
    for reference in refused - refunded:
        yield Violation(NOT_REFUNDED, reference)
    for reference in refunded & paid:
        yield Violation(PAID_AND_REFUNDED, reference)
    for reference in refunded - paid - (refused & found.references(books.HOLD)):
        yield Violation(STRAY_REFUND, f"{reference} was refunded, and not both held and refused")


def _check_answers(plan, found):
    receipts = {entry.receipt for entry in found.entries}
    for checkout in plan:
        if checkout.given_up:
            statuses = [answer.status for answer in checkout.answers[-5:]]
            yield Violation(STUCK, f"{checkout.name} was last answered {statuses}")
        for body in checkout.different_successes:
            for receipt in set(json.loads(body)["receipts"]) - receipts:
                yield Violation(LOST, f"{checkout.name} was given the receipt {receipt}")
        for answer in checkout.answers:
            if not _is_allowed(answer, checkout, is_refused=checkout.key in found.refusals):
                yield Violation(WRONG_ANSWER, f"{checkout.name} got {answer.status} {answer.body}")


def _is_allowed(answer, checkout, is_refused):
    if answer.is_unknown:
        return checkout.may_leave_a_case or is_refused
    if checkout.path in MESSAGES:
        return answer.status == (402 if is_refused else 201)
    return True


def _check_cases(plan, found):
    unexplained = list(found.cases)
    for checkout in plan:
        is_refused = checkout.key in found.refusals
        if checkout.trouble:
            unexplained = [case for case in unexplained if case not in found.cases_of(checkout)]
        elif is_refused or checkout.may_leave_a_case:
            kind = "failed task" if is_refused else "outcome unknown"
            if expected := [case for case in found.cases_of(checkout) if case.kind == kind]:
                unexplained.remove(expected[0])
            elif is_refused:
                yield Violation(WRONG_CASE, f"{checkout.name} was refused, and is no failed task")
    for case in unexplained:
        yield Violation(NEEDLESS_CASE, str(case))
