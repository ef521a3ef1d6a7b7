"""Moves that commit in a way of the driver's or the database's own."""

from contextlib import closing

import sqlalchemy as sa
from sqlalchemy.orm import Session

from tests.fuzz.moves import (
    INSERT,
    MYSQL,
    POSTGRESQL,
    SQLITE,
    insert,
    pooled_connection,
    unusual_move,
)


@unusual_move(drivers=(*POSTGRESQL, *MYSQL))
def two_phase_connection(stage, n):
    with stage.bank.engine.connect() as connection:
        transaction = connection.begin_twophase()
        connection.execute(sa.text(INSERT.format(n)))
        transaction.prepare()
        transaction.commit()


@unusual_move(drivers=(*POSTGRESQL, *MYSQL))
def two_phase_session(stage, n):
    with Session(stage.bank.engine, twophase=True) as session:
        session.add(stage.bank.Payment(amount=n))
        session.commit()


@unusual_move()
def driver_connection(stage, n):
    driver = pooled_connection(stage).driver_connection
    driver.cursor().execute(INSERT.format(n))
    driver.commit()


@unusual_move()
def other_driver_connection(stage, n):
    with closing(stage.bank.engine.raw_connection()) as pooled:
        pooled.driver_connection.cursor().execute(INSERT.format(n))
        pooled.driver_connection.commit()


@unusual_move(drivers=("psycopg", *SQLITE))
def driver_execute(stage, n):
    pooled_connection(stage).execute(INSERT.format(n))


@unusual_move(drivers=("psycopg",))
def driver_transaction(stage, n):
    pooled = pooled_connection(stage)
    with pooled.transaction():
        pooled.execute(INSERT.format(n))


@unusual_move(drivers=SQLITE)
def driver_script(stage, n):
    pooled_connection(stage).executescript(INSERT.format(n))


@unusual_move(drivers=MYSQL)
def driver_query(stage, n):
    pooled_connection(stage).query(INSERT.format(n))


@unusual_move(drivers=MYSQL)
def driver_begin(stage, n):
    """MySQL commits the open transaction when another begins."""
    driver_query(stage, n)
    pooled_connection(stage).begin()


@unusual_move(drivers=MYSQL)
def ddl(stage, n):
    """MySQL commits the open transaction before any DDL."""
    insert(stage, n)
    stage.bank.run("DROP TABLE IF EXISTS absent")


@unusual_move(drivers=MYSQL)
def call(stage, n):
    stage.bank.run(f"CALL book({n})")


@unusual_move(drivers=MYSQL)
def call_that_commits(stage, n):
    stage.bank.run(f"CALL book_and_commit({n})")
