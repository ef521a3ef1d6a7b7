"""Notices when a request reaches the limit that the manual states for SQLite.

SQLite has one writer. If a view makes or commits a write to another database while its
transaction on the main one is open, the record has to wait there, and a kill loses it.
"""

from weakref import WeakSet

import sqlalchemy as sa


class SQLiteLimit:
    def __init__(self, main_engine, other_engines):
        self.is_reached = False
        self._in_use, self._writers = set(), WeakSet()
        if main_engine.name != "sqlite":
            return
        sa.event.listen(main_engine, "checkout", lambda driver, *_: self._in_use.add(driver))
        for event in ("checkin", "detach"):
            sa.event.listen(main_engine, event, lambda driver, _: self._in_use.discard(driver))
        for engine in other_engines:
            sa.event.listen(engine, "before_cursor_execute", self._before_statement)
            sa.event.listen(engine, "commit", self._before_commit)

    def _before_statement(self, connection, cursor, statement, *_):
        if statement.startswith("INSERT"):
            self._writers.add(connection)
            self._check_main_database()

    def _before_commit(self, connection):
        if connection in self._writers:
            self._check_main_database()

    def _check_main_database(self):
        self.is_reached |= any(driver.in_transaction for driver in self._in_use)
