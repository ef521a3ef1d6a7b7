"""What the watch knows about one of the app's engines."""

import re
from typing import Any

import sqlalchemy as sa

from ..storage.dialects import dialect_of
from ..storage.failures import Failure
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

    def leaves_doubt(self, error: BaseException) -> bool:
        """Whether a commit that failed with ``error`` may have gone through all the same."""
        # A pooler that has lost the server's answer sends an error of its own in its place.
        is_servers_word = self.dialect.driver.code(error) is not None
        is_unsure = self.dialect.failure(error) in (Failure.OUTAGE, Failure.REFUSAL)
        if is_unsure or not (
            is_servers_word and isinstance(error, self.identity.loaded_dbapi.Error)
        ):
            return True
        return self.identity.is_disconnect(error, None, None)
