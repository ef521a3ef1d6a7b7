"""Moves that leave the view's session: other engines and binds, threads and nested requests.

They write to `entry`, which the session never reads, and they read nothing that the session
changes. So what a view sees is the same whether or not atomic=True holds its commits.
"""

import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context

import sqlalchemy as sa
from flask import copy_current_request_context

from tests.fuzz.moves import NOT_HELD, POSTGRESQL, move, unusual_move

INSERT = "INSERT INTO entry (amount) VALUES ({})"
READ = "SELECT count(*) FROM account"


@contextmanager
def new_engine(stage, **options):
    """Make an engine for the main database, which `db` does not own."""
    engine = sa.create_engine(stage.bank.engine.url, **stage.engine_options, **options)
    try:
        yield engine
    finally:
        engine.dispose()


def write_through(engine, n):
    with engine.begin() as connection:
        connection.execute(sa.text(INSERT.format(n)))


def reflect(engine):
    with engine.begin() as connection:
        entry = sa.Table("entry", sa.MetaData(), autoload_with=connection)
        return entry.c.keys(), connection.scalar(sa.select(entry.c.id).where(entry.c.id < 0))


@unusual_move(atomic=NOT_HELD)
def own_engine(stage, n):
    with new_engine(stage) as engine:
        write_through(engine, n)


@unusual_move(atomic=NOT_HELD)
def own_engine_autocommits(stage, n):
    with new_engine(stage, isolation_level="AUTOCOMMIT") as engine:
        write_through(engine, n)


@move()
def own_engine_reads(stage, n):
    with new_engine(stage) as engine:
        return reflect(engine)


@move(ahead_on=POSTGRESQL)  # Reflection calls functions, and each would commit by itself.
def own_engine_reads_in_autocommit(stage, n):
    with new_engine(stage, isolation_level="AUTOCOMMIT") as engine:
        return reflect(engine)


@unusual_move(atomic=NOT_HELD)
def other_database(stage, n):
    write_through(stage.other_engine, n)


@unusual_move(atomic=NOT_HELD)
def other_database_autocommits(stage, n):
    write_through(stage.other_engine.execution_options(isolation_level="AUTOCOMMIT"), n)


@move()
def other_database_reads(stage, n):
    return reflect(stage.other_engine)


@move()
def other_database_reads_in_autocommit(stage, n):
    return reflect(stage.other_engine.execution_options(isolation_level="AUTOCOMMIT"))


@unusual_move()
def other_bind(stage, n):
    stage.session.add(stage.BoundEntry(amount=n))


@unusual_move()
def other_bind_connection(stage, n):
    write_through(stage.bank.engines["other"], n)


def in_thread(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


def with_copied_variables(stage, function):
    def in_own_app_context():
        with stage.bank.app.app_context():
            return function()

    return in_thread(copy_context().run, in_own_app_context)


@unusual_move(atomic=NOT_HELD)
def thread_with_variables(stage, n):
    with_copied_variables(stage, lambda: stage.commit_entry(n))


@move()
def thread_with_variables_reads(stage, n):
    return with_copied_variables(stage, lambda: stage.bank.run(READ).scalar())


@unusual_move(atomic=NOT_HELD)
def thread_with_request(stage, n):
    in_thread(copy_current_request_context(stage.commit_entry), n)


@unusual_move(atomic=NOT_HELD)
def thread_with_request_elsewhere(stage, n):
    in_thread(copy_current_request_context(write_through), stage.other_engine, n)


@move()
def thread_with_request_reads(stage, n):
    return in_thread(copy_current_request_context(lambda: stage.bank.run(READ).scalar()))


@unusual_move()
def nested_request(stage, n):
    """The inner request shares the view's app context, and so its session."""
    with stage.bank.post("/inner", key=str(uuid.uuid4()), json=n) as response:
        return response.status_code


@unusual_move(atomic=NOT_HELD)
def nested_request_in_own_context(stage, n):
    with stage.bank.app.app_context():
        return nested_request(stage, n)
