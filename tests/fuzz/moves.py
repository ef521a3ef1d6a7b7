"""The things that a random view can do, and what the guard promises for each of them.

A move is a function of the stage and of `n`, its place in the view. Whatever it writes is marked
with `n`, so a write that happens twice shows as a repeated mark. It returns what it has read.
"""

from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from decimal import Decimal

import sqlalchemy as sa
from flask import after_this_request

SQLITE = ("pysqlite",)
POSTGRESQL = ("psycopg", "psycopg2", "pg8000")
MYSQL = ("pymysql", "mysqldb")
EVERY_DRIVER = (*SQLITE, *POSTGRESQL, *MYSQL)

#: What atomic=True does with a move: it holds its writes, or it lets them commit at once.
HELD, NOT_HELD = "held", "not held"

INSERT = "INSERT INTO payment (amount) VALUES ({})"
#: A move that changes a balance adds `BASE ** n`, so each digit counts the runs of one move.
BASE = 4


@dataclass(frozen=True)
class Move:
    run: Callable
    #: The drivers that can make this move.
    drivers: tuple = EVERY_DRIVER
    #: The drivers on which the record may commit ahead, and keep the key though nothing is left.
    ahead_on: tuple = ()
    #: None means that atomic=True refuses the move, or answers it differently by design.
    atomic: str | None = HELD


MOVES = {}


def move(**traits):
    """Register a function as a move. The traits are the fields of `Move`."""

    def register(function):
        MOVES[function.__name__] = Move(function, **traits)
        return function

    return register


def unusual_move(**traits):
    """Register a move that the record may go ahead of, and that atomic=True does not take."""
    return move(**{"ahead_on": EVERY_DRIVER, "atomic": None} | traits)


def pooled_connection(stage):
    return stage.session.connection().connection


@move()
def add(stage, n):
    stage.bank.add(n)


@move()
def insert(stage, n):
    stage.bank.run(f"/* note */ {INSERT.format(n)}")


@move()
def update(stage, n):
    stage.bank.run(f"UPDATE account SET balance = balance + {BASE**n} WHERE id = 2")


@move()
def update_nothing(stage, n):
    stage.bank.run("DELETE FROM account WHERE id = -2")


@move()
def hidden_write(stage, n):
    stage.bank.run(f"INSERT INTO inbox VALUES ({n})" if stage.is_sqlite else f"SELECT debit({n})")


@move()
def read(stage, n):
    amounts = sorted(stage.session.scalars(sa.select(stage.bank.Payment.amount)))
    return amounts, int(stage.bank.run("SELECT balance FROM account WHERE id = 2").scalar())


@move()
def count(stage, n):
    return stage.bank.Payment.query.count()


@move()
def flush(stage, n):
    stage.session.flush()


@move()
def commit(stage, n):
    stage.session.commit()


@move()
def rollback(stage, n):
    stage.session.rollback()


@move()
def close(stage, n):
    stage.session.close()


@move()
def remove(stage, n):
    stage.session.remove()


@move()
def savepoint(stage, n):
    with stage.session.begin_nested():
        stage.bank.add(n)


@move()
def undone_savepoint(stage, n):
    with suppress(LookupError), stage.session.begin_nested():
        insert(stage, n)
        raise LookupError


@move()
def failed_flush(stage, n):
    stage.bank.add(None)
    stage.session.flush()


@move()
def commit_later(stage, n):
    after_this_request(lambda response: stage.session.commit() or response)


@move(ahead_on=EVERY_DRIVER)
def raw_cursor(stage, n):
    pooled_connection(stage).cursor().execute(INSERT.format(n))


# With these two a connection can reach a commit without a statement, which counts on MySQL.
@move(ahead_on=MYSQL)
def raw_commit(stage, n):
    pooled_connection(stage).commit()


@move(ahead_on=MYSQL)
def raw_rollback(stage, n):
    pooled_connection(stage).rollback()


@unusual_move()
def failed_statement(stage, n):
    with suppress(sa.exc.DBAPIError):
        stage.bank.run("SELECT nothing FROM payment")


@unusual_move()
def commit_statement(stage, n):
    stage.bank.run("COMMIT")


@unusual_move()
def rollback_statement(stage, n):
    stage.bank.run("ROLLBACK")


@unusual_move()
def begin_statement(stage, n):
    stage.bank.run("BEGIN")


@unusual_move()
def savepoint_statement(stage, n):
    stage.bank.run("SAVEPOINT mine")


@unusual_move()
def release_statement(stage, n):
    stage.bank.run("RELEASE SAVEPOINT mine")


@unusual_move()
def rollback_to_statement(stage, n):
    stage.bank.run("ROLLBACK TO SAVEPOINT mine")


@unusual_move()
def session_autocommits(stage, n):
    stage.session.connection(execution_options={"isolation_level": "AUTOCOMMIT"})


@move(atomic=None)
def other_session(stage, n):
    with stage.bank.app.app_context():
        stage.bank.pay(n)


@move(atomic=None)
def other_connection(stage, n):
    with stage.bank.engine.begin() as connection:
        connection.execute(sa.text(INSERT.format(n)))


@move(atomic=None)
def other_reader(stage, n):
    with stage.bank.engine.begin() as connection:
        return connection.scalar(sa.text("SELECT count(*) FROM payment"))


@unusual_move()
def raw_connection(stage, n):
    with closing(stage.bank.engine.raw_connection()) as raw:
        raw.cursor().execute(INSERT.format(n))
        raw.commit()


@unusual_move()
def autocommit(stage, n):
    with stage.bank.engine.connect() as connection:
        connection.execution_options(isolation_level="AUTOCOMMIT")
        connection.execute(sa.text(INSERT.format(n)))


@move()
def assign(stage, n):
    stage.shared_account().balance += BASE**n


@move()
def assign_twice(stage, n):
    """The second value can take the place in memory of one that a hook had assigned."""
    account, half = stage.shared_account(), Decimal(BASE**n // 2)
    account.balance += half
    account.balance += half
