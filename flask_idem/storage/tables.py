"""Declares our tables, in stock types so that Alembic can generate and compare them."""

from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy.dialects.mysql import LONGBLOB
from sqlalchemy.schema import SchemaItem

from ..database.database import Database
from .identity import CALLER_BYTES, ID_BYTES

ROUTE_LENGTH = BY_LENGTH = 255
REASON_LENGTH = 1000

# Binary, because MySQL's collations would take different text keys for equal.
_HASH = sa.LargeBinary().with_variant(sa.BINARY(ID_BYTES), "mysql", "mariadb")
_BLOB = sa.LargeBinary().with_variant(LONGBLOB(), "mysql", "mariadb")


class Tables(NamedTuple):
    """The tables that every app has. The table of tasks comes only with a task."""

    records: sa.Table
    reservations: sa.Table
    history: sa.Table


class MainDatabase(Database):
    """The database that has our tables."""

    missing_table_advice = (
        "flask_idem's tables are missing or incomplete. Every app needs idempotency_records,"
        " idempotency_reservations and idempotency_history, and an app's first task adds"
        " idempotency_tasks. With Flask-SQLAlchemy, run `flask db migrate` and `flask db upgrade`,"
        " or db.create_all(). Otherwise use Alembic or metadata.create_all(). Those see the tables"
        " only after Idempotency() has been created and the tasks have been declared."
    )

    def __init__(self, engine: sa.Engine, tables: Tables, *rest: Any) -> None:
        super().__init__(engine, tables.records, *rest)
        self.tables = tables
        #: A session can be asked where it would send this.
        self.sample_write = sa.insert(tables.records)

    def is_reached_by(self, bind: sa.Engine | sa.Connection) -> bool:
        """Tell whether ``bind`` leads here. A copy that ``execution_options`` has made does too."""
        return bind.dialect is self.engine.dialect


def find_table(metadata: sa.MetaData, name: str) -> sa.Table | None:
    prefix = f"{metadata.schema}." if metadata.schema else ""
    return metadata.tables.get(f"{prefix}idempotency_{name}")


def declare_tables(metadata: sa.MetaData) -> Tables:
    """Declare the tables that every app needs.

    Their times are milliseconds since 1970, by the database's clock.
    """
    records = _declare(
        metadata,
        "records",
        sa.Column("id", _HASH, nullable=False),
        sa.Column("state", sa.String(16), nullable=False),
        sa.Column("revision", sa.BigInteger, nullable=False),
        sa.Column("fingerprint", _HASH, nullable=False),
        sa.Column("route", sa.String(ROUTE_LENGTH), nullable=False),
        sa.Column("status", sa.SmallInteger),
        sa.Column("payload", _BLOB, nullable=False),
        sa.Column("written_at", sa.BigInteger, nullable=False),
        sa.Column("expires_at", sa.BigInteger),
        sa.PrimaryKeyConstraint("id", name="pk_idempotency_records"),
        sa.Index("ix_idempotency_records_expires_at", "expires_at"),
    )
    # Rows live for about a lease, so an index on expires_at would cost more than it saves.
    reservations = _declare(
        metadata,
        "reservations",
        sa.Column("id", _HASH, nullable=False),
        sa.Column("owner", sa.BigInteger, nullable=False),
        sa.Column("fingerprint", _HASH, nullable=False),
        sa.Column("expires_at", sa.BigInteger, nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_idempotency_reservations"),
    )
    history = _declare(
        metadata,
        "history",
        sa.Column("number", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        sa.Column("written_at", sa.BigInteger, nullable=False),
        sa.Column("action", sa.String(16), nullable=False),
        sa.Column("record_id", _HASH),
        sa.Column("route", sa.String(ROUTE_LENGTH)),
        sa.Column("status", sa.SmallInteger),
        sa.Column("operator", sa.String(BY_LENGTH)),
        sa.Column("reason", sa.String(REASON_LENGTH)),
        sa.Column("caller_hash", sa.String(2 * CALLER_BYTES)),
        sa.PrimaryKeyConstraint("number", name="pk_idempotency_history"),
        sa.Index("ix_idempotency_history_record_id", "record_id"),
        with_rowid=True,
    )
    return Tables(records, reservations, history)


def declare_task_table(metadata: sa.MetaData) -> None:
    """Declare the table of tasks. An app's first task does this, so others need no migration."""
    _declare(
        metadata,
        "tasks",
        sa.Column("id", _HASH, nullable=False),
        sa.Column("name", sa.String(ROUTE_LENGTH), nullable=False),
        sa.Column("payload", _BLOB, nullable=False),
        # When it was deferred, or else when it last became a case.
        sa.Column("created_at", sa.BigInteger, nullable=False),
        # Null once the task has become a case.
        sa.Column("due_at", sa.BigInteger),
        sa.Column("tries", sa.Integer, nullable=False),
        sa.Column("owner", sa.BigInteger),
        sa.Column("error", sa.String(ROUTE_LENGTH)),
        sa.PrimaryKeyConstraint("id", name="pk_idempotency_tasks"),
        # By name first, so that no backlog of one task lies in the way of another.
        sa.Index("ix_idempotency_tasks_name_due_at", "name", "due_at"),
    )


def _declare(
    metadata: sa.MetaData, name: str, *parts: SchemaItem, with_rowid: bool = False
) -> sa.Table:
    """Declare a table, unless another extension object or the app's reflection has.

    On SQLite, an insert into a table ``with_rowid`` changes the app's ``last_insert_rowid()``.
    """
    if (table := find_table(metadata, name)) is not None:
        return table
    options: dict[str, Any] = {"mysql_engine": "InnoDB", "mariadb_engine": "InnoDB"}
    return sa.Table(
        f"idempotency_{name}", metadata, *parts, sqlite_with_rowid=with_rowid, **options
    )
