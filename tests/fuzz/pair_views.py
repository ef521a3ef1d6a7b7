"""Random views that pair their writes with domain keys and tasks, through any kind of session."""

import random
from dataclasses import dataclass
from itertools import count

from tests.fuzz.views import MODES, SEED

MOST_MARKS = 17
DEFERRALS = ["defer before", "defer after"]

#: "second" is a session on its own connection, and "joined" is one on the app's connection.
PLACES = ["app", "app", "app", "second", "joined"]
#: These blocks open a session or a connection, which their moves call "block".
OPENERS = ["session", "session.begin", "copy's session", "engine.begin", "copy.begin"]
#: What the app's `get_bind` sends to a cached copy of the engine.
ROUTINGS = ["nothing", "nothing", "everything", "payments"]


@dataclass(frozen=True)
class Write:
    """Writes the mark `n`, by itself or paired with a domain key or a task.

    `pair` is None, "once", "defer before" or "defer after". `passes` says whether the call is given
    the place's session as `session=`.
    """

    n: int
    place: str = "app"
    how: str = "statement"
    pair: str | None = None
    passes: bool = False
    #: The function of `once` raises after it has written.
    raises: bool = False
    #: The task is in another transaction than its write and is not refused, so it commits later.
    is_late: bool = False


@dataclass(frozen=True)
class Act:
    """Does a "commit" or a "rollback", or catches a statement that must "fail"."""

    verb: str
    place: str = "app"


@dataclass(frozen=True)
class Block:
    """Runs moves in one of the `OPENERS`, or in a "savepoint" of `place`."""

    kind: str
    moves: list
    commits: bool = True
    place: str = "block"


@dataclass(frozen=True)
class PairView:
    moves: list
    ending: int | str = 201
    mode: str = "default"
    keyed: bool = True
    routing: str = "nothing"
    #: The view goes on after a move has raised.
    catches: bool = False
    #: The second session is committed in teardown, and not just closed.
    commits_in_teardown: bool = False


def random_pair_views(purpose, number):
    """Yield views, each with a generator for any further choices about it."""
    for each in range(number):
        chance = random.Random(f"{SEED} pairs {purpose} {each}")
        yield _Author(chance).view(), chance


class _Author:
    def __init__(self, chance):
        self._chance, self._marks = chance, count(1)
        self._keyed = chance.random() < 0.7
        # Most views that use every place are refused, so many keep to the app's connection.
        self._roams = chance.random() < 0.6

    def view(self):
        chance = self._chance
        places = PLACES if self._roams else ["app", "app", "joined"]
        moves = [each for _ in range(chance.randint(1, 4)) for each in self._moves(places, 0)]
        if chance.random() < 0.1:
            moves.append(Act("fail"))
        if chance.random() < 0.5:
            moves.append(Act("commit"))
            if self._roams and chance.random() < 0.3:
                moves.append(self._late_task())
        return PairView(
            moves,
            ending=chance.choice([201] * 6 + [400, 500, "raise"]),
            mode=chance.choice(list(MODES)),
            keyed=self._keyed,
            routing=chance.choice(ROUTINGS),
            catches=chance.random() < 0.5,
            commits_in_teardown=chance.random() < 0.5,
        )

    def _moves(self, places, depth):
        chance = self._chance
        place, roll = chance.choice(places), chance.random()
        if roll < 0.5 or depth == 2:
            return self._write(place)
        place = "app" if place == "joined" else place
        if roll < 0.72:
            verbs = ["fail"] if depth else ["commit", "commit", "rollback", "fail"]
            return [Act(chance.choice(verbs), place)]
        if roll < 0.86 or depth or not self._roams:
            inner = [place, place, "joined"] if place == "app" else [place]
            return [Block("savepoint", self._body(inner, depth), chance.random() < 0.6, place)]
        kind = chance.choice(OPENERS)
        if self._keyed and chance.random() < 0.25:
            # With a key, and no write on the app's connection, a misplaced task is refused.
            write = Write(next(self._marks), "block", self._how(), "defer after")
            return [Act("commit"), Block(kind, [write], chance.random() < 0.7)]
        body = self._body(["block", "block", "block", "app"], depth)
        return [Block(kind, body, chance.random() < 0.7)]

    def _late_task(self):
        pair = "defer before" if self._keyed else self._chance.choice(DEFERRALS)
        write = Write(next(self._marks), "block", self._how(), pair, is_late=True)
        return Block(self._chance.choice(OPENERS), [write])

    def _body(self, places, depth):
        size = self._chance.randint(1, 2)
        return [each for _ in range(size) for each in self._moves(places, depth + 1)]

    def _how(self):
        return self._chance.choice(["unflushed", "flushed", "statement"])

    def _write(self, place):
        chance = self._chance
        pair = chance.choice([None, "once", "once", *DEFERRALS])
        passes = chance.random() < 0.5
        if pair != "once" and place in ("second", "block"):
            passes = True  # Nothing else tells a task which write it goes with.
        raises = pair == "once" and chance.random() < 0.15
        return [Write(next(self._marks), place, self._how(), pair, passes, raises)]
