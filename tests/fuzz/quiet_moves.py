"""Writes that pass for reads, in any letter case, alone and behind a row lock."""

import random

from tests.fuzz.moves import MYSQL, POSTGRESQL, SQLITE, move, unusual_move


def spelled(stage, n, words):
    """Give each letter a case of its own, which is the same each time that this view is played."""
    chance = random.Random(f"{stage.view.moves} {n}")
    return "".join(chance.choice((letter.lower(), letter.upper())) for letter in words)


def quiet_move(drivers):
    """Register a move, and another that first locks a row."""

    def register(write):
        def locked(stage, n):
            select, lock = (spelled(stage, n, words) for words in ("select", "for update"))
            stage.bank.run(f"{select} id FROM account WHERE id = 3 {lock}")
            write(stage, n)

        locked.__name__ = f"locked_{write.__name__}"
        move(drivers=drivers)(locked)
        return move(drivers=drivers)(write)

    return register


@quiet_move(POSTGRESQL)
def large_object(stage, n):
    stage.bank.run(spelled(stage, n, f"select lo_from_bytea(0, '{n}')"))


@quiet_move(POSTGRESQL)
def notification(stage, n):
    stage.bank.run(f"{spelled(stage, n, 'select pg_notify')}('marks', '{n}')")


@quiet_move(POSTGRESQL)
def notification_in_a_block(stage, n):
    stage.bank.run(spelled(stage, n, f"do $$ begin notify marks, '{n}'; end $$"))


@quiet_move((*POSTGRESQL, *MYSQL))
def function(stage, n):
    stage.bank.run(spelled(stage, n, f"select debit({n})"))


@unusual_move(drivers=SQLITE)
def replace_behind_with(stage, n):
    """Outside a transaction, sqlite3 begins none for this."""
    words = f"with n(a) as (select {n}) replace into payment (amount) select a from n"
    stage.bank.run(spelled(stage, n, words))
