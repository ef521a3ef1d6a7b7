"""What differs between databases. What differs between their drivers is in ``drivers``."""

import sqlalchemy as sa

from ..drivers import DRIVERS, Driver
from .base import Detector, Dialect
from .mysql import MySQL
from .postgresql import PostgreSQL
from .sqlite import AsyncSQLite, SQLite

__all__ = ["Detector", "Dialect", "dialect_of"]

_DIALECTS: dict[str, type[Dialect]] = {
    "postgresql": PostgreSQL,
    "mysql": MySQL,
    "mariadb": MySQL,
    "sqlite": SQLite,
}


def dialect_of(engine: sa.Engine) -> Dialect:
    if engine.dialect.is_async:
        # Its connections answer only inside their event loop, so we ask them nothing.
        return (AsyncSQLite if engine.name == "sqlite" else Dialect)(Driver())
    if engine.name in _DIALECTS and engine.driver in DRIVERS:
        return _DIALECTS[engine.name](DRIVERS[engine.driver])
    return Dialect(Driver())
