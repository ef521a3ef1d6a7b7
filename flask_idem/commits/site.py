"""What the watch knows about one of the app's engines."""

import re
from typing import Any

import sqlalchemy as sa

from ..storage.dialects import dialect_of
from .statements import Statement


class Site:
    def __init__(self, engine: sa.Engine) -> None:
        self.dialect = dialect_of(engine)
        #: SQLAlchemy's dialect object, which only this engine and its connections have.
        self.identity = engine.dialect
        self._untransactional: frozenset[str] | None = None

    def table_without_transactions(self, raw: Any, statement: Statement) -> str | None:
        """A table named in ``statement`` that keeps each write at once, such as a MyISAM one."""
        if self._untransactional is None:
            query = self.dialect.tables_without_transactions
            self._untransactional = (
                frozenset(row[0] for row in self.dialect.send(raw, query)) if query else frozenset()
            )
        if not self._untransactional:
            return None
        names = re.findall(r"\w+", statement.sql) if statement.verb != "INSERT" else []
        return min(
            self._untransactional & {statement.table.rpartition(".")[2], *names}, default=None
        )
