"""Random views, made from a seed. Set FUZZ_SEED to get other ones."""

import os
import random
from contextlib import contextmanager
from dataclasses import dataclass

from tests.fuzz import driver_moves, outside_moves, quiet_moves  # noqa: F401 (They add moves.)
from tests.fuzz.hooks import FEE_HOOKS
from tests.fuzz.moves import HELD, MOVES, NOT_HELD

SEED = os.environ.get("FUZZ_SEED", "0")

MODES = {"default": {}, "commit": {"commit": True}, "atomic": {"atomic": True}}
ENDINGS = [201, 201, 303, 307, 400, "abort 404", 500, "raise"]
MOST_MOVES = 8


@dataclass(frozen=True)
class View:
    moves: list
    ending: int | str = 201
    mode: str = "default"

    @property
    def fails(self):
        return self.ending in (500, "raise")

    @property
    def succeeds(self):
        return self.ending in (201, 303, 307)

    def marks_not_held(self):
        """Return the marks that commit at once even under atomic=True."""
        return {n for n, name in enumerate(self.moves, 1) if MOVES[name].atomic == NOT_HELD}


def random_views(stage, purpose, count):
    """Yield views, each with a generator for any further choices about it."""
    for number in range(count):
        chance = random.Random(f"{SEED} {purpose} {stage.driver} {stage.hook.__name__} {number}")
        yield _random_view(chance, stage), chance


def _random_view(chance, stage):
    mode = chance.choice(["default", *MODES])
    names = _possible_moves(mode, stage)
    # One move that goes ahead excuses any case, so many views should have none.
    if chance.random() < 0.4:
        names = [name for name in names if stage.driver not in MOVES[name].ahead_on]
    # A view draws on only a few kinds of move, so that these meet each other often.
    names = [*chance.sample(sorted(names), 5), "add", "commit"]
    moves = chance.choices(names, k=chance.randint(1, MOST_MOVES))
    if mode == "atomic":
        moves = _fit_for_atomic(moves, stage)
    elif stage.is_sqlite and {"begin_statement", "savepoint_statement"}.intersection(moves):
        # Such a transaction locks other connections out once it has read, or holds a record.
        moves = [name for name in moves if name.endswith("_statement") or _is_ordinary(name)]
    return View(moves, chance.choice(ENDINGS), mode)


def _is_ordinary(name):
    """Say whether the move writes only through the session's own methods."""
    return MOVES[name].atomic == HELD and not MOVES[name].ahead_on


def _possible_moves(mode, stage):
    names = [name for name, move in MOVES.items() if stage.driver in move.drivers]
    if mode == "atomic":
        return [name for name in names if MOVES[name].atomic]
    if mode == "commit":
        # Nothing promises whether the guard's rollback comes before such a commit or after it.
        names.remove("commit_later")
        # On PostgreSQL the guard's commit would be a rollback, so it answers 500 by design.
        names.remove("failed_statement")
        if stage.hook in FEE_HOOKS:
            # The guard flushes the fee and runs the view in a savepoint, to undo the view alone.
            # Only the session's own methods know of that savepoint and of the flush's locks.
            return [name for name in names if _is_ordinary(name)]
    return names


def _fit_for_atomic(moves, stage):
    if stage.is_sqlite:
        # A held commit keeps SQLite's one lock, so other writers have to come before it.
        moves = sorted(moves, key=lambda name: MOVES[name].atomic != NOT_HELD)
        # Unprotected, SQLite would really commit a savepoint that opens its transaction.
        first = {"savepoint": ["update_nothing"], "undone_savepoint": ["update_nothing"]}
        moves = [step for name in moves for step in (*first.get(name, []), name)]
    return [*moves, "commit"]


@contextmanager
def named_on_failure(*subjects):
    """Add the seed to a failure, with the view as it would be written among a test's examples."""
    try:
        yield
    except Exception as error:
        error.add_note(f"FUZZ_SEED={SEED}: {', '.join(map(repr, subjects))}")
        raise
