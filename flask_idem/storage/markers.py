"""Keeps a record in a file beside a SQLite database, while the table cannot take it.

SQLite has one writer. A record that has to go ahead cannot commit while the request holds the write
lock, and must not while the request is reading, since the commit would wait for that read or spoil
its snapshot. So the record is saved as a *marker*, which is removed once a later one has committed.
If the worker dies first, the key's next reservation or an operator's next look restores it.

A marker is made under the write lock, and each record that guards a write is checked against the
markers under that lock too. So the fence holds between a marker and a row.
"""

import os
from contextlib import suppress
from pathlib import Path

import sqlalchemy as sa
from msgspec import Struct, msgpack
from sqlalchemy.pool import PoolProxiedConnection

from ..database.compiled import OWN_SESSION
from ..database.dialects.sqlite import SQLite
from ..database.failures import Unavailable
from ..database.pool import Work
from .fence import Fence, Overtaken
from .identity import ID_BYTES, binding_id
from .records import Record, State
from .tables import MainDatabase

#: The folder has the name of the database's file, and then this.
_SUFFIX = "-idempotency"


class Marker(Struct, frozen=True, array_like=True):
    """Holds a record that has yet to reach the table."""

    record: Record
    retention_ms: int | None


class Markers:
    """Saves, restores and removes the markers of one SQLite file."""

    #: It is known once we have had a connection, which every attempt has at its gate.
    _folder: str | None = None

    def __init__(self, database: MainDatabase, fence: Fence) -> None:
        self._database = database
        self._fence = fence
        assert isinstance(database.dialect, SQLite)
        self._sqlite = database.dialect
        self.is_locked = database.dialect.is_locked
        records, reservations, _ = database.tables
        key, binding = (sa.bindparam(name, None, records.c.id.type) for name in ("key", "binding"))
        is_progress = records.c.state.in_([State.STEPS.value, State.FINISHED.value])
        self._drop_progress = database.compile(
            sa.delete(records).where(records.c.id == key, is_progress)
        )
        is_its = (reservations.c.id == key) | (reservations.c.id == binding)
        is_live = reservations.c.expires_at > database.dialect.now
        self._find_lease = database.compile(sa.select(reservations.c.id).where(is_its, is_live))

    def commit_or_save(
        self,
        write: Work[object],
        marker: Marker,
        pooled: PoolProxiedConnection,
        *,
        may_commit: bool,
    ) -> bool:
        """Run ``write`` on a connection of our own, and return whether it has committed.

        If it may not, or a reader is in its way, it only tests the fence and ``marker`` is saved.
        """
        raw = pooled.dbapi_connection
        with self._sqlite.flushing(raw), self._sqlite.write_lock(raw):
            write(pooled)
            if may_commit and self._sqlite.try_to_send(raw, "COMMIT"):
                return True
            self.save(marker)
            return False

    def save(self, marker: Marker) -> None:
        """Put the marker on the disk, whole or not at all."""
        path = Path(self._path(marker.record.id))
        draft = path.with_suffix(f".{marker.record.revision:x}")
        try:
            path.parent.mkdir(exist_ok=True)
            mode = os.stat(str(path.parent).removesuffix(_SUFFIX)).st_mode
            with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
                file.write(msgpack.encode(marker))
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        except OSError as error:
            raise Unavailable(error) from error
        for folder in (path.parent, path.parent.parent):
            _flush_folder(folder)

    def read(self, record_id: bytes) -> Marker | None:
        try:
            with open(self._path(record_id), "rb") as file:
                return msgpack.decode(file.read(), type=Marker)
        except FileNotFoundError:
            return None

    def remove(self, record_id: bytes, revision: int | None = None) -> None:
        """Remove a marker, unless a ``revision`` is given and it has another."""
        if (marker := self.read(record_id)) and revision in (None, marker.record.revision):
            Path(self._path(record_id)).unlink(missing_ok=True)

    def restore(self, pooled: PoolProxiedConnection, record_id: bytes) -> bool:
        """Move the markers of a record and its binding to the table. Return if there were any."""
        self._find_folder(pooled)
        markers = [*filter(None, map(self.read, (record_id, binding_id(record_id))))]
        for marker in markers:
            if self._is_alone(pooled):
                with self._sqlite.flushing(pooled.dbapi_connection):
                    self._insert(pooled, marker)
                self.remove(marker.record.id, marker.record.revision)
            else:
                self._insert(pooled, marker)  # The app may roll this back, so the marker stays.
        return bool(markers)

    def restore_abandoned(self) -> None:
        """Restore each marker whose attempt is no longer running."""

        def restore_each(pooled: PoolProxiedConnection) -> None:
            folder = Path(self._find_folder(pooled))
            for path in folder.glob("?" * 2 * ID_BYTES) if self._is_alone(pooled) else ():
                ids = {"key": (id_ := bytes.fromhex(path.name)), "binding": binding_id(id_)}
                if not self._find_lease.run(pooled, ids).rows:
                    self.restore(pooled, id_)

        if self._folder is None or (os.path.isdir(self._folder) and os.listdir(self._folder)):
            self._database.run(restore_each)

    def _insert(self, pooled: PoolProxiedConnection, marker: Marker) -> None:
        self._drop_progress.run(pooled, {"key": marker.record.id})
        with suppress(Overtaken):  # Any other record is a later one.
            self._fence.write(pooled, marker.record, seen=None, retention_ms=marker.retention_ms)

    def _is_alone(self, pooled: PoolProxiedConnection) -> bool:
        """Tell whether this is a connection of our own, and outside a transaction."""
        return OWN_SESSION in pooled.info and self._sqlite.is_outside_transaction(pooled)

    def _find_folder(self, pooled: PoolProxiedConnection) -> str:
        if self._folder is None:  # The engine's URL may be a URI, or be ignored by its creator.
            files = self._sqlite.send(pooled.dbapi_connection, "PRAGMA database_list")
            self._folder = files[0][2] + _SUFFIX
        return self._folder

    def _path(self, record_id: bytes) -> str:
        return f"{self._folder}{os.sep}{record_id.hex()}"


def _flush_folder(folder: Path) -> None:
    with suppress(OSError):  # Not every system can, and SQLite ignores that too.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
