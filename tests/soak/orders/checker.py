"""Holds the shop's ledger against the answers, the provider's payments and the work left."""

import json
from collections import Counter

from tests.soak.checker import DOUBLED, LOST, NEEDLESS_CASE, STUCK, Violation
from tests.soak.orders.books import HOLD, ORDER, SETTLEMENT, SHIPMENT
from tests.soak.orders.plan import ORDERS

NO_EFFECT = "committed order with no effect"
STRAY_EFFECT = "effect of a rolled-back order"
STILL_HELD = "funds still held"
WRONG_PAYMENT = "payment and ledger disagree"
LEFT_OVER = "work left over"


def check(plan, entries, payments, cases, stats):
    yield from _check_doubles(entries, payments)
    yield from _check_orders(entries)
    yield from _check_payouts(entries, set(payments))
    yield from _check_answers(plan, {entry.receipt for entry in entries})
    yield from _check_what_is_left(cases, stats)


def _check_doubles(entries, payments):
    effects = Counter((entry.kind, entry.reference) for entry in entries)
    effects.update(("payment", reference) for reference in payments)
    for (kind, reference), count in effects.items():
        if count > 1:
            yield Violation(DOUBLED, f"{reference} has {count} of the kind {kind}")


def _check_orders(entries):
    committed = {entry.receipt for entry in entries if entry.kind == ORDER}
    shipped = _references(entries, SHIPMENT)
    for receipt in committed - shipped:
        yield Violation(NO_EFFECT, f"the order {receipt} was never shipped")
    for receipt in shipped - committed:
        yield Violation(STRAY_EFFECT, f"{receipt} was shipped, and is no order")


def _check_payouts(entries, paid):
    held, settled = _references(entries, HOLD), _references(entries, SETTLEMENT)
    for reference in held - settled:
        yield Violation(STILL_HELD, f"{reference} was held, and never settled")
    for reference in (paid | settled) - (paid & settled & held):
        facts = {"held": held, "paid": paid, "settled": settled}
        only = " and ".join(fact for fact, references in facts.items() if reference in references)
        yield Violation(WRONG_PAYMENT, f"{reference} was only {only}")


def _check_answers(plan, receipts):
    for checkout in plan:
        name = f"{checkout.path} {checkout.key}"
        if checkout.given_up:
            statuses = [answer.status for answer in checkout.answers[-5:]]
            yield Violation(STUCK, f"{name} was last answered {statuses}")
        for body in checkout.different_successes:
            for receipt in set(json.loads(body)["receipts"]) - receipts:
                yield Violation(LOST, f"{name} was given the receipt {receipt}")


def _check_what_is_left(cases, stats):
    for name in ("waiting_tasks", "unfinished_steps"):
        if stats[name]:
            yield Violation(LEFT_OVER, f"{name} is {stats[name]}")
    for case in cases:
        # That view commits for itself, so it can be cut off between its commit and its answer.
        if case.route != f"POST {ORDERS}":
            yield Violation(NEEDLESS_CASE, str(case))


def _references(entries, kind):
    return {entry.reference for entry in entries if entry.kind == kind}
