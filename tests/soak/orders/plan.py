"""What the clients will send, which of them retry, and what goes wrong, all decided by the seed."""

import random
import uuid
from dataclasses import dataclass
from itertools import cycle

from tests.soak.orders.provider import LIMIT
from tests.soak.plan import AT_RANDOM, COPY_WEIGHTS, DEFAULT, Fault, Operation, Posting

ORDERS, QUICK_ORDERS, LATE_ORDERS = "/orders", "/quick-orders", "/late-orders"
BASKETS, DECLINED_ORDERS = "/baskets", "/declined-orders"
CLAIMS, DECLINED_CLAIMS = "/claims", "/declined-claims"
PAYOUTS, DEFERRED_PAYOUTS = "/payouts", "/deferred-payouts"
#: These two are the broker's topics, and stand where a request has its path.
TOP_UP_MESSAGES, PAYOUT_MESSAGES = MESSAGES = "top-up message", "payout message"
PATH_WEIGHTS = {
    ORDERS: 10,
    QUICK_ORDERS: 5,
    LATE_ORDERS: 10,
    BASKETS: 5,
    DECLINED_ORDERS: 5,
    CLAIMS: 15,
    DECLINED_CLAIMS: 5,
    PAYOUTS: 20,
    DEFERRED_PAYOUTS: 10,
    PAYOUT_MESSAGES: 10,
    TOP_UP_MESSAGES: 5,
}
DECLINED = DECLINED_ORDERS, DECLINED_CLAIMS
#: These views commit for themselves, so they can be cut off between their commit and their answer.
PATHS_THAT_COMMIT = ORDERS, LATE_ORDERS

AFTER_DEFER, AFTER_ORDER = "after defer()", "after the order's commit"
AFTER_LATE_DEFER = "after a defer() that follows the commit"
IN_TASK, AFTER_TASK = "before a task's commit", "after a task's commit"
AFTER_HOLD, AFTER_SENDING = "after the hold", "after the provider paid"
IN_SETTLEMENT, IN_RESUMPTION = "before the settlement's commit", "in a resumed payout"
AFTER_REFUSAL, IN_REFUND = "after the provider refused", "before the refund's commit"
BEFORE_ACKNOWLEDGING = "before a message is acknowledged"

_IF_PAID = AFTER_SENDING, IN_SETTLEMENT, IN_RESUMPTION
_IF_REFUSED = AFTER_REFUSAL, IN_REFUND
_IN_ANY_PAYOUT = AFTER_HOLD, AFTER_SENDING, IN_SETTLEMENT, *_IF_REFUSED
#: The moments that an operation can pass. At each it can wait for a fault, or raise.
MOMENTS = {
    ORDERS: [AFTER_DEFER, AFTER_ORDER, IN_TASK, AFTER_TASK],
    QUICK_ORDERS: [AFTER_DEFER, IN_TASK],
    LATE_ORDERS: [AFTER_LATE_DEFER, IN_TASK],
    BASKETS: [AFTER_DEFER, IN_TASK],
    DECLINED_ORDERS: [AFTER_DEFER],
    CLAIMS: [AFTER_DEFER, IN_TASK, AFTER_TASK],
    DECLINED_CLAIMS: [AFTER_DEFER],
    PAYOUTS: [*_IN_ANY_PAYOUT, IN_RESUMPTION],
    DEFERRED_PAYOUTS: [AFTER_DEFER, *_IN_ANY_PAYOUT],
    PAYOUT_MESSAGES: [*_IN_ANY_PAYOUT, BEFORE_ACKNOWLEDGING],
    TOP_UP_MESSAGES: [IN_TASK, AFTER_TASK, BEFORE_ACKNOWLEDGING],
}
FAULT_MOMENTS = [*dict.fromkeys(each for path in MOMENTS for each in MOMENTS[path]), AT_RANDOM]

#: A deferred payout of one of these amounts has that trouble, and may end as a case.
RECEIPT_GIVES_UP, UNSTORABLE, CANCELLED_EARLY, CANCELLED_AFTER_HOLD = TROUBLES = range(1, 5)

SHARE_THAT_NEVER_RETRIES = 1 / 3
SHARE_THAT_RAISES = 0.1
SHARE_REFUSED = 0.3


@dataclass(slots=True)
class Checkout(Operation):
    """Each has a caller of its own, by which its case is known."""

    retries: bool = True
    #: The moment at which its view or its task raises, the first time that it gets there.
    raises_at: str | None = None

    @property
    def trouble(self):
        amount = self.postings[0].amount
        return amount if self.path == DEFERRED_PAYOUTS and amount in TROUBLES else None

    @property
    def prize(self):
        """A claim's task key. It is the reference of the first of the two claims that share it."""
        return self.postings[-1].reference

    @property
    def is_struck_in_its_view(self):
        """Whether its fault's moment comes before its answer, if it comes at all."""
        if self.path == PAYOUTS:
            return self.fault.moment not in (IN_RESUMPTION, IN_REFUND)
        return self.fault.moment in (AFTER_DEFER, AFTER_ORDER, AFTER_LATE_DEFER)


def make_plan(count, seed, fault_every, deck, mode=DEFAULT, moments=FAULT_MOMENTS):
    dice = random.Random(seed)
    faults = _deal(deck, moments, dice)
    plan = [
        _checkout(dice, number, next(faults) if number % fault_every == fault_every // 2 else None)
        for number in range(count)
    ]
    for checkout in plan:
        checkout.may_leave_a_case = mode == DEFAULT and checkout.path in PATHS_THAT_COMMIT
    _pair_claims([checkout for checkout in plan if checkout.path in (CLAIMS, DECLINED_CLAIMS)])
    return plan


def _checkout(dice, number, fault):
    key = str(uuid.UUID(int=dice.getrandbits(128), version=4))
    moment = fault.moment if fault else AT_RANDOM
    paths = [path for path in PATH_WEIGHTS if moment in (AT_RANDOM, *MOMENTS[path])]
    (path,) = dice.choices(paths, [PATH_WEIGHTS[path] for path in paths])
    checkout = Checkout(key, path, [], fault=fault)
    if moment == IN_RESUMPTION:
        checkout.retries, checkout.raises_at = False, AFTER_HOLD
    elif path in DECLINED or (path not in MESSAGES and dice.random() < SHARE_THAT_NEVER_RETRIES):
        checkout.retries = False
    else:
        (checkout.copies,) = dice.choices(list(COPY_WEIGHTS), COPY_WEIGHTS.values())
    if not fault and dice.random() < SHARE_THAT_RAISES:
        moment = checkout.raises_at = dice.choice(MOMENTS[path])
    is_refused = moment in _IF_REFUSED or (moment not in _IF_PAID and dice.random() < SHARE_REFUSED)
    amount = max(dice.randint(1, LIMIT), TROUBLES.stop) + (LIMIT if is_refused else 0)
    if path == DEFERRED_PAYOUTS and not (fault or checkout.raises_at or is_refused):
        amount = [*TROUBLES, amount][number % 5]
    checkout.postings.append(Posting(key, account=number, amount=amount))
    return checkout


def _pair_claims(claims):
    """Have every second claim ask for the prize of the one before it."""
    first = None
    for claim in claims:
        # A task finds its mishap by its prize, so a claim with such a mishap must be the first.
        moment = claim.fault.moment if claim.fault else claim.raises_at
        if first and moment not in (IN_TASK, AFTER_TASK):
            claim.postings.append(first.postings[0])
            first = None
        else:
            first = claim


def _deal(deck, moments, dice):
    turns = {kind: cycle(dice.sample(moments, len(moments))) for kind in dict.fromkeys(deck)}
    while True:
        for kind in dice.sample(deck, len(deck)):
            yield Fault(kind, next(turns[kind]))
