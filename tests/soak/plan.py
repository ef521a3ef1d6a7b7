"""What the clients will send and which faults come with it, all decided by the seed."""

import random
import uuid
from dataclasses import dataclass, field
from typing import NamedTuple

from tests.soak.ledger import ACCOUNTS

KILL, FREEZE, DATABASE = "worker killed", "worker frozen", "database crashed"

# Dealt like a deck of cards, so that even a short run meets every kind.
FAULT_DECK = [KILL] * 12 + [FREEZE] * 7 + [DATABASE]
PATH_WEIGHTS = {"/deposits": 60, "/transfers": 15, "/payouts": 10, "/awards": 15}
COPY_WEIGHTS = {1: 75, 2: 20, 4: 5}
SHARE_THAT_RAISES = 0.01
SHARE_OF_AWARDS_CLAIMED_AGAIN = 0.5


class Posting(NamedTuple):
    reference: str
    account: int
    amount: int


class Fault(NamedTuple):
    kind: str
    aimed: bool  # strikes right after this operation's commit, and not at a random moment


@dataclass(slots=True)
class Operation:
    key: str
    path: str
    postings: list[Posting]
    copies: int = 1  # sent at the same moment
    raises: bool = False  # the first copy raises after its commit
    fault: Fault | None = None
    answers: list = field(default_factory=list)
    given_up: bool = False

    @property
    def caller(self):
        return self.postings[0].account

    @property
    def successes(self):
        return [answer for answer in self.answers if answer.succeeded]


def make_plan(count, seed, fault_every, deck=FAULT_DECK):
    dice = random.Random(seed)
    faults = _deal(deck, dice)
    last_award = None
    plan = []
    for number in range(count):
        key = str(uuid.UUID(int=dice.getrandbits(128), version=4))
        path = _pick(PATH_WEIGHTS, dice)
        postings = [
            Posting(f"{key}/{leg}", dice.choice(ACCOUNTS), dice.randint(-9999, 9999))
            for leg in range(2 if path in ("/transfers", "/payouts") else 1)
        ]
        if path == "/awards":
            if last_award and dice.random() < SHARE_OF_AWARDS_CLAIMED_AGAIN:
                postings = last_award
            last_award = postings
        operation = Operation(key, path, postings, copies=_pick(COPY_WEIGHTS, dice))
        if number % fault_every == fault_every // 2:
            operation.fault = next(faults)
        else:
            operation.raises = dice.random() < SHARE_THAT_RAISES
        plan.append(operation)
    return plan


def _pick(weights, dice):
    return dice.choices(list(weights), weights.values())[0]


def _deal(deck, dice):
    aimed = True
    while True:
        for kind in dice.sample(deck, len(deck)):
            yield Fault(kind, aimed)
            aimed = not aimed
