"""What the clients will send and which faults come with it, all decided by the seed."""

import random
import uuid
from dataclasses import dataclass, field
from itertools import cycle
from typing import NamedTuple

from tests.soak.ledger import ACCOUNTS

KILL, FREEZE, DATABASE = "worker killed", "worker frozen", "database crashed"
BLACK_HOLE, PARTITION = NETWORK_FAULTS = "black hole", "partition"
OUTAGES = DATABASE, *NETWORK_FAULTS
BEFORE_COMMIT, AFTER_COMMIT, AT_RANDOM = "before a commit", "after a commit", "at random"
IN_SLOW_VIEW = "in a slow view"
DEFAULT, ATOMIC, AT_MOST_ONCE, RECOVER = MODES = "default", "atomic", "at-most-once", "recover"

# Dealt like a deck of cards, so that even a short run meets every kind.
FAULT_DECK = (KILL,) * 6 + (FREEZE,) * 3 + (DATABASE,)
NETWORK_DECK = (KILL,) * 3 + (FREEZE,) * 2 + (DATABASE,) + (BLACK_HOLE,) * 4 + (PARTITION,) * 2
PATH_WEIGHTS = {"/deposits": 50, "/transfers": 15, "/awards": 15, "/refunds": 10, "/payouts": 10}
# The others leave their commit to the guard, or write only in steps.
PATHS_THAT_COMMIT = {"/deposits", "/transfers", "/awards"}
#: The paths that can have `recover`, and how often each commits.
COMMITS = {"/deposits": 1, "/transfers": 2}
COPY_WEIGHTS = {1: 75, 2: 20, 4: 5}
SHARE_THAT_RAISES = 0.01
SLOW_EVERY = 100
SHARE_OF_AWARDS_CLAIMED_AGAIN = 0.5


class Posting(NamedTuple):
    reference: str
    account: int
    amount: int


class Fault(NamedTuple):
    kind: str
    moment: str  # unless it is at random, this operation's view waits there to be struck


@dataclass(slots=True)
class Operation:
    key: str
    path: str
    postings: list[Posting]
    may_leave_a_case: bool = False
    copies: int = 1  # sent at the same moment
    raises: bool = False  # the first copy raises after its commit
    is_slow: bool = False  # the first copy outlasts its lease
    runs_at_most_once: bool = False
    has_recover: bool = False
    fault: Fault | None = None
    answers: list = field(default_factory=list)
    given_up: bool = False

    @property
    def name(self):
        return f"{self.path} {self.key}"

    @property
    def caller(self):
        return self.postings[0].account

    @property
    def successes(self):
        return [answer for answer in self.answers if answer.succeeded]

    @property
    def different_successes(self):
        return {answer.body for answer in self.successes}

    @property
    def ended_unknown(self):
        final = [answer for answer in self.answers if answer.is_final]
        return bool(final) and final[-1].is_unknown


def make_plan(count, seed, fault_every, deck=FAULT_DECK, mode=DEFAULT):
    dice = random.Random(seed)
    faults = _deal(deck, dice)
    # Steps are for views that are retried.
    weights = PATH_WEIGHTS | ({"/payouts": 0} if mode == AT_MOST_ONCE else {})
    last_award = None
    plan = []
    for number in range(count):
        key = str(uuid.UUID(int=dice.getrandbits(128), version=4))
        path = _pick(weights, dice)
        postings = [
            Posting(f"{key}/{leg}", dice.choice(ACCOUNTS), dice.randint(-9999, 9999))
            for leg in range(2 if path in ("/transfers", "/payouts") else 1)
        ]
        if path == "/awards":
            if last_award and dice.random() < SHARE_OF_AWARDS_CLAIMED_AGAIN:
                postings = last_award
            last_award = postings
        may_leave_a_case = mode == AT_MOST_ONCE or (mode != ATOMIC and path in PATHS_THAT_COMMIT)
        operation = Operation(key, path, postings, may_leave_a_case, _pick(COPY_WEIGHTS, dice))
        operation.runs_at_most_once = mode == AT_MOST_ONCE
        operation.has_recover = mode == RECOVER and path in COMMITS
        if number % fault_every == fault_every // 2:
            operation.fault = next(faults)
        else:
            operation.is_slow = number % SLOW_EVERY == 0
            operation.raises = dice.random() < SHARE_THAT_RAISES
        plan.append(operation)
    return plan


def _pick(weights, dice):
    return dice.choices(list(weights), weights.values())[0]


def _deal(deck, dice):
    usual = [AFTER_COMMIT, BEFORE_COMMIT, AT_RANDOM]
    for_network = [IN_SLOW_VIEW, AFTER_COMMIT, IN_SLOW_VIEW, BEFORE_COMMIT]
    moments = {kind: cycle(for_network if kind in NETWORK_FAULTS else usual) for kind in deck}
    while True:
        for kind in dice.sample(deck, len(deck)):
            yield Fault(kind, next(moments[kind]))
