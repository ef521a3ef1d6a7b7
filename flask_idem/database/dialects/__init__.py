"""Hides the differences between databases. Those between their drivers are in ``drivers``."""

from weakref import WeakKeyDictionary

import sqlalchemy as sa

from ..drivers import DRIVERS, Driver
from .base import Detector, Dialect, assume_a_write
from .mysql import MySQL
from .postgresql import PostgreSQL
from .sqlite import SQLite

__all__ = ["UNKNOWN_DIALECT", "Detector", "Dialect", "SQLite", "assume_a_write", "dialect_of"]

_DIALECTS: dict[str, type[Dialect]] = {
    "postgresql": PostgreSQL,
    "mysql": MySQL,
    "mariadb": MySQL,
    "sqlite": SQLite,
}


#: For a database or a driver that we do not know. We send nothing on its connections.
UNKNOWN_DIALECT = Dialect(Driver())

_known: WeakKeyDictionary[sa.Dialect, Dialect] = WeakKeyDictionary()


def dialect_of(engine: sa.Engine) -> Dialect:
    """Return the one ``Dialect`` of an engine and its copies."""
    # An async engine's connections answer only inside their event loop.
    if engine.dialect.is_async or engine.name not in _DIALECTS or engine.driver not in DRIVERS:
        return UNKNOWN_DIALECT
    if engine.dialect not in _known:
        _known[engine.dialect] = _DIALECTS[engine.name](DRIVERS[engine.driver])
    return _known[engine.dialect]
