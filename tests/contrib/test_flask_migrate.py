import re
import subprocess
import sys

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.operations import Operations
from flask_sqlalchemy_lite import SQLAlchemy

from flask_idem import Idempotency
from tests.support.bank import is_replay
from tests.support.servers import PROJECT

APP = """
from flask import Flask
from flask_migrate import Migrate, init, migrate, upgrade
from flask_sqlalchemy import SQLAlchemy
from flask_idem import Idempotency

app = Flask(__name__)
app.config["SQLALCHEMY_DATABASE_URI"] = {url!r}
db = SQLAlchemy(app)
Migrate(app, db)
Idempotency(db, scope=str, app=app).task(lambda: None)

with app.app_context():
    init(), migrate(), upgrade()
"""

TABLES = [f"idempotency_{name}" for name in ("records", "reservations", "history", "tasks")]
#: As 0.1.0 created them.
FIRST_TABLES = [
    "CREATE TABLE idempotency_records (id {hash} NOT NULL, state VARCHAR(16) NOT NULL,"
    " revision BIGINT NOT NULL, fingerprint {hash} NOT NULL, route VARCHAR(255) NOT NULL,"
    " status SMALLINT, payload {blob} NOT NULL, written_at BIGINT NOT NULL, expires_at BIGINT,"
    " CONSTRAINT pk_idempotency_records PRIMARY KEY (id))",
    "CREATE INDEX ix_idempotency_records_expires_at ON idempotency_records (expires_at)",
    "CREATE TABLE idempotency_reservations (id {hash} NOT NULL, owner BIGINT NOT NULL,"
    " fingerprint {hash} NOT NULL, expires_at BIGINT NOT NULL,"
    " CONSTRAINT pk_idempotency_reservations PRIMARY KEY (id)){options}",
]
FIRST_TYPES = {
    "sqlite": {"hash": "BLOB", "blob": "BLOB", "options": " WITHOUT ROWID"},
    "postgresql": {"hash": "BYTEA", "blob": "BYTEA", "options": ""},
    "mariadb": {"hash": "BINARY(32)", "blob": "LONGBLOB", "options": ""},
}


def pending_changes(engine, metadata):
    with engine.connect() as connection:
        return compare_metadata(MigrationContext.configure(connection), metadata)


def schema(engine):
    inspector = sa.inspect(engine)
    return repr(
        [
            describe(table)
            for table in TABLES
            for describe in (
                inspector.get_columns,
                inspector.get_pk_constraint,
                inspector.get_indexes,
            )
        ]
    )


@pytest.mark.databases("sqlite", "postgresql", "mariadb")
def test_flask_migrate_makes_the_same_tables_as_create_all(make_bank, database_url, tmp_path):
    (tmp_path / "app.py").write_text(APP.format(url=database_url))
    program = [sys.executable, "app.py"]
    subprocess.run(program, cwd=tmp_path, check=True, timeout=60)
    (migration,) = (path.read_text() for path in tmp_path.glob("migrations/versions/*.py"))
    assert "flask_idem" not in migration
    assert "pk_idempotency_records" in migration

    bank = make_bank()
    bank.idem.task(lambda: None)
    assert pending_changes(bank.engine, bank.db.metadata) == []
    bank.route()(bank.pay)
    assert [is_replay(bank.post()) for _ in range(2)] == [False, True]
    migrated = schema(bank.engine)
    bank.db.metadata.drop_all(bank.engine)
    bank.db.metadata.create_all(bank.engine)
    assert schema(bank.engine) == migrated


@pytest.mark.databases(*FIRST_TYPES)
def test_the_tables_of_the_first_release_lack_only_the_history(make_bank, database):
    bank = make_bank(create_tables=False)
    for statement in FIRST_TABLES:
        bank.sql(statement.format(**FIRST_TYPES[database]))
    bank.Payment.__table__.create(bank.engine)
    bank.route()(bank.pay)
    assert [is_replay(bank.post()) for _ in range(2)] == [False, True]
    refusal = bank.cli("forget", "--caller", "ann", "--yes")
    assert ("flask db migrate" in refusal.output, is_replay(bank.post())) == (True, True)
    bank.db.metadata.tables["idempotency_history"].create(bank.engine)
    assert pending_changes(bank.engine, bank.db.metadata) == []


def test_alembic_finds_the_tables_on_the_metadata_that_was_given():
    metadata = sa.MetaData()
    Idempotency(SQLAlchemy(), metadata=metadata, scope=str)
    changes = pending_changes(sa.create_engine("sqlite://"), metadata)
    added = {subject.name for kind, subject in changes if kind == "add_table"}
    assert added == {*TABLES} - {"idempotency_tasks"}


def test_an_app_that_has_reflected_the_older_tables_gets_the_new_one():
    engine, metadata = sa.create_engine("sqlite://"), sa.MetaData()
    with engine.begin() as connection:
        for statement in FIRST_TABLES:
            connection.exec_driver_sql(statement.format(**FIRST_TYPES["sqlite"]))
    metadata.reflect(engine)
    Idempotency(SQLAlchemy(), metadata=metadata, scope=str)
    assert pending_changes(engine, metadata)[0][1].name == "idempotency_history"


@pytest.mark.databases("sqlite")
def test_the_changelogs_way_to_rebuild_an_old_table_on_sqlite(make_bank):
    bank = make_bank(create_tables=False)
    records = bank.db.metadata.tables["idempotency_records"]
    records.dialect_options["sqlite"]["with_rowid"] = True
    bank.db.metadata.create_all(bank.engine)
    bank.route()(bank.pay)
    bank.post()

    changelog = (PROJECT / "CHANGELOG.md").read_text()
    (migration,) = re.findall(r"```python\n(without_rowid.*?)```", changelog, re.S)
    with bank.engine.begin() as connection:
        exec(migration, {"op": Operations(MigrationContext.configure(connection))})

    schema = dict(bank.sql("SELECT name, sql FROM sqlite_master"))
    assert "WITHOUT ROWID" in schema["idempotency_records"]
    assert "ix_idempotency_records_expires_at" in schema
    assert (is_replay(bank.post()), bank.amounts()) == (True, [5])
