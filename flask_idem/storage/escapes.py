"""The app's other connections during an attempt. A write on one would outlive a failure."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from sqlalchemy.pool import PoolProxiedConnection

from ..errors import UsageError
from .commits import Commits

_deliberate = ContextVar("deliberate", default=False)

_ESCAPED = (
    "This write would escape the request's transaction through another bind, connection or"
    " session, and a retry would repeat it. Write through db.session, move it to"
    " attempt.on_commit(), or mark it as deliberate: `with attempt.outside_transaction():`."
)


@contextmanager
def deliberate_writes() -> Iterator[None]:
    token = _deliberate.set(True)
    try:
        yield
    finally:
        _deliberate.reset(token)


class OtherConnections:
    def __init__(self, commits: Commits) -> None:
        self._commits = commits
        self._watched: set[PoolProxiedConnection] = set()

    def refuse_write(self, if_: Callable[[], bool] = lambda: True) -> None:
        if self._commits.deferred and not _deliberate.get() and if_():
            self._commits.fail(UsageError(_ESCAPED))

    def watch_raw(self, other: PoolProxiedConnection) -> None:
        """We cannot see this one's statements, so we take a commit to mean that it wrote."""
        commit = other.commit

        def vetted_commit() -> None:
            self.refuse_write()
            commit()

        self._override(other, commit=vetted_commit)

    def share_with(self, other: PoolProxiedConnection) -> None:
        """SQLite in memory has one connection, and its other users must not end our work."""
        if self._commits.has_work:
            self._override(other, commit=do_nothing, rollback=do_nothing)

    def release(self) -> None:
        for other in self._watched:
            vars(other).pop("commit", None)
            vars(other).pop("rollback", None)

    def _override(self, other: PoolProxiedConnection, **methods: Callable[[], None]) -> None:
        vars(other).update(methods)
        self._watched.add(other)


def do_nothing() -> None:
    pass
