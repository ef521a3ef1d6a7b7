"""Writes whose loss would do no harm: those of reservations, and the deletion of expired rows."""

import sqlalchemy as sa
from sqlalchemy.pool import PoolProxiedConnection

from .compiled import Compiled
from .database import Database
from .senders import Result, Values


class Unflushed:
    """A write that waits neither for the disk nor for a synchronous standby, which may be gone.

    Inside a transaction it does wait, or the transaction's other writes would not either.
    """

    def __init__(self, database: Database, write: sa.Insert | sa.Update | sa.Delete) -> None:
        self._database = database
        self._in_transaction = self._alone = database.compile(write)
        if (skip_flush := database.dialect.skip_flush) is not None:
            self._alone = database.compile(write.returning(skip_flush))

    def run(self, pooled: PoolProxiedConnection, values: Values) -> Result:
        return self._for(pooled).run(pooled, values)

    def execute(self) -> int:
        """Run it as ``Database.execute`` does, and return its row count."""
        return self._database.run(lambda pooled: self._for(pooled).fetch({}, pooled))[0]

    def _for(self, pooled: PoolProxiedConnection) -> Compiled:
        is_alone = self._database.dialect.is_outside_transaction(pooled)
        return self._alone if is_alone else self._in_transaction
