"""What the clients will send, which of them retry, and what goes wrong, all decided by the seed."""

import random
import uuid
from dataclasses import dataclass
from itertools import cycle

from tests.soak.plan import AT_RANDOM, COPY_WEIGHTS, FAULT_DECK, Fault, Operation, Posting

ORDERS, QUICK_ORDERS, BASKETS = "/orders", "/quick-orders", "/baskets"
DECLINED_ORDERS, PAYOUTS = "/declined-orders", "/payouts"
PATH_WEIGHTS = {ORDERS: 20, QUICK_ORDERS: 20, BASKETS: 10, DECLINED_ORDERS: 10, PAYOUTS: 40}

AFTER_DEFER, AFTER_ORDER = "after defer()", "after the order's commit"
IN_TASK, AFTER_TASK = "before a task's commit", "after a task's commit"
AFTER_HOLD, AFTER_SENDING = "after the hold", "after the provider paid"
IN_SETTLEMENT, IN_RESUMPTION = "before the settlement's commit", "in a resumed payout"

#: The moments that an operation passes. At each it can wait for a fault, or raise.
MOMENTS = {
    ORDERS: [AFTER_DEFER, AFTER_ORDER, IN_TASK, AFTER_TASK],
    QUICK_ORDERS: [AFTER_DEFER, IN_TASK],
    BASKETS: [AFTER_DEFER, IN_TASK],
    DECLINED_ORDERS: [AFTER_DEFER],
    PAYOUTS: [AFTER_HOLD, AFTER_SENDING, IN_SETTLEMENT, IN_RESUMPTION],
}
AFTER_THE_ANSWER = {IN_TASK, AFTER_TASK, IN_RESUMPTION}
FAULT_MOMENTS = [*dict.fromkeys(MOMENTS[ORDERS] + MOMENTS[PAYOUTS]), AT_RANDOM]

SHARE_THAT_NEVER_RETRIES = 1 / 3
SHARE_THAT_RAISES = 0.1


@dataclass(slots=True)
class Checkout(Operation):
    retries: bool = True
    #: The moment at which its view or its task raises, the first time that it gets there.
    raises_at: str | None = None


def make_plan(count, seed, fault_every, deck=FAULT_DECK, moments=FAULT_MOMENTS):
    dice = random.Random(seed)
    faults = _deal(deck, moments, dice)
    return [
        _checkout(dice, next(faults) if number % fault_every == fault_every // 2 else None)
        for number in range(count)
    ]


def _checkout(dice, fault):
    key = str(uuid.UUID(int=dice.getrandbits(128), version=4))
    moment = fault.moment if fault else AT_RANDOM
    paths = [path for path in PATH_WEIGHTS if moment in (AT_RANDOM, *MOMENTS[path])]
    (path,) = dice.choices(paths, [PATH_WEIGHTS[path] for path in paths])
    posting = Posting(key, account=dice.randint(1, 5000), amount=dice.randint(1, 9999))
    checkout = Checkout(key, path, [posting], fault=fault)
    if moment == IN_RESUMPTION:
        checkout.retries, checkout.raises_at = False, AFTER_HOLD
        return checkout
    checkout.retries = dice.random() >= SHARE_THAT_NEVER_RETRIES
    if checkout.retries:
        (checkout.copies,) = dice.choices(list(COPY_WEIGHTS), COPY_WEIGHTS.values())
    if not fault and dice.random() < SHARE_THAT_RAISES:
        checkout.raises_at = dice.choice(MOMENTS[path])
    return checkout


def _deal(deck, moments, dice):
    turns = {kind: cycle(dice.sample(moments, len(moments))) for kind in dict.fromkeys(deck)}
    while True:
        for kind in dice.sample(deck, len(deck)):
            yield Fault(kind, next(turns[kind]))
