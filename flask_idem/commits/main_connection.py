"""Chooses the connection on which our row commits together with a session's writes."""

from contextlib import suppress

import sqlalchemy as sa
from sqlalchemy.orm import Session

from ..storage.tables import MainDatabase
from .changes import WRITES, connections_with
from .pin import pin_of


def main_connection(session: Session, database: MainDatabase) -> sa.Connection:
    """Return the session's own connection to the main database, and open one if need be.

    A session has a connection for each copy of an engine, such as a tenant's, and they commit one
    by one. So this is the one on which it has written, or else the one on which it would.
    """
    binds: list[sa.Connection | sa.Engine] = [pin.connection] if (pin := pin_of(session)) else []
    binds += filter(database.is_reached_by, connections_with(session, WRITES))
    if not binds:
        with suppress(Exception):  # A session that routes may have no bind for our table.
            binds.append(session.get_bind(clause=database.sample_write))
    # Even for a connection that it has, this is what sends the session's pending savepoints.
    return session.connection(
        {"bind": next(filter(database.is_reached_by, binds), database.engine)}
    )
