"""Provides the base model and the helpers that work alike on SQLite, PostgreSQL and MariaDB."""

from typing import Annotated, Any, cast
from uuid import UUID, uuid4

from flask_sqlalchemy import SQLAlchemy
from sqlalchemy import BigInteger, CursorResult, Integer, String, Update, text
from sqlalchemy.orm import DeclarativeBase, mapped_column, registry

MAX_TEXT = 64

Id = Annotated[UUID, mapped_column(primary_key=True, default=uuid4)]


def text_of(length: int) -> String:
    # MariaDB's default collation takes "gold" and "GOLD" for the same value.
    return String(length).with_variant(String(length, collation="utf8mb4_bin"), "mysql", "mariadb")


class Model(DeclarativeBase):
    registry = registry(
        type_annotation_map={
            # SQLite numbers new rows only in a column that is spelt INTEGER.
            int: BigInteger().with_variant(Integer(), "sqlite"),
            str: text_of(MAX_TEXT),
        }
    )


def create_tables(db: SQLAlchemy) -> None:
    if db.engine.name == "sqlite":
        with db.engine.connect() as connection:
            # Readers then never wait for a writer. The file remembers the setting.
            connection.execute(text("PRAGMA journal_mode=WAL"))
    db.create_all()


def update_one(db: SQLAlchemy, statement: Update) -> bool:
    """Run a conditional UPDATE of one row, and return whether the row met the condition."""
    result = db.session.execute(statement.execution_options(synchronize_session=False))
    return cast("CursorResult[Any]", result).rowcount == 1
