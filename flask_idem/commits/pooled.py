"""Reports what the app does with a pooled connection where SQLAlchemy has no event for it.

That is a commit and how it ended, a statement on a raw cursor, and any use of the driver's own
connection. While a watch is open, each pooled connection is given a subclass that reports these.
The pool makes a new proxy for each checkout, so the subclass never reaches another request.
"""

from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any, Protocol
from weakref import WeakKeyDictionary

from sqlalchemy.engine.default import DefaultExecutionContext
from sqlalchemy.pool import PoolProxiedConnection

from ..database.drivers import Driver
from . import forks
from .statements import text_of

#: A cursor's methods that take a statement, and those that run something without one.
_TAKE_A_STATEMENT = ("execute", "executemany", "copy", "copy_expert", "stream")
_TAKE_NO_STATEMENT = ("callproc", "copy_from", "executescript")
#: A connection's methods whose names begin with these neither write nor commit.
_HARMLESS = ("get_", "create_", "_")

_pooled_of_cursor: WeakKeyDictionary[Any, "Pooled"] = WeakKeyDictionary()


class Listener(Protocol):
    """Receives the statements, commits and rollbacks of one pooled connection."""

    driver: Driver

    @property
    def writes(self) -> object:
        """The ``Writes`` that it reports to, which identifies its attempt."""

    def before_statement(
        self,
        pooled: PoolProxiedConnection,
        sql: str | None,
        context: DefaultExecutionContext | None,
    ) -> bool:
        """Prepare for a statement, and return whether to skip it.

        ``context`` is ``None`` for a raw cursor. For a use of the driver's connection ``sql`` is
        ``None`` too.
        """

    def statement_failed(self, error: BaseException) -> None: ...

    def commit(self, pooled: PoolProxiedConnection, commit: Callable[[], None]) -> None:
        """Call ``commit`` once the record is in its place, unless the commit is to be held."""

    def rollback(self, pooled: PoolProxiedConnection, rollback: Callable[[], None]) -> None:
        """Call ``rollback``, unless that would undo commits that are held."""


class Pooled(PoolProxiedConnection):
    """A pooled connection that reports to its listener, for as long as it has one."""

    __slots__ = ()

    listener: Listener | None
    #: Identifies the process that set the listener. A forked child inherits no attempt.
    fork_depth: int
    #: Set while SQLAlchemy takes a cursor for itself. Its events will announce that statement.
    is_serving_sqlalchemy = False

    def commit(self) -> None:
        commit = self.dbapi_connection.commit  # type: ignore[union-attr]
        listener = listener_of(self)
        listener.commit(self, commit) if listener else commit()

    def rollback(self) -> None:
        rollback = self.dbapi_connection.rollback  # type: ignore[union-attr]
        listener = listener_of(self)
        listener.rollback(self, rollback) if listener else rollback()

    def cursor(self, *args: Any, **options: Any) -> Any:
        cursor = super().cursor(*args, **options)
        if self.is_serving_sqlalchemy or not self.listener:
            return cursor
        if type(cursor) is not cursor.__class__ or not hasattr(type(cursor), "execute"):
            self._report(None)  # A tracer's proxy passes its statements on, out of our sight.
            return cursor
        try:
            # A subclass and not a proxy, since the drivers' helpers insist on a real cursor.
            cursor = self.listener.driver.recast(cursor, _reporting(type(cursor)))
            _pooled_of_cursor[cursor] = self
        except TypeError:
            self._report(None)  # Nor can we see those of a driver that we do not know.
        return cursor

    @property
    def driver_connection(self) -> Any:  # type: ignore[override]
        self._report(None)
        return super().driver_connection

    def __getattr__(self, name: str) -> Any:
        """Report a call of the driver's own methods, such as ``execute`` or ``tpc_prepare``."""
        attribute = getattr(self.dbapi_connection, name)
        if not callable(attribute) or isinstance(attribute, type) or name.startswith(_HARMLESS):
            return attribute
        return partial(self._call_the_driver, attribute)

    def _call_the_driver(self, method: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        self._report(None)
        return method(*args, **options)

    def _report(self, sql: str | None) -> bool:
        """Report a statement, or ``None`` for a use of the driver. Return whether to skip it."""
        listener = listener_of(self) if self.is_valid else None
        return listener is not None and listener.before_statement(self, sql, None)


def report_to(pooled: PoolProxiedConnection, listener: Listener | None) -> Listener | None:
    """Have ``pooled`` report to ``listener`` from now on, or to nobody. Return ``listener``."""
    vars(pooled).update(listener=listener, fork_depth=forks.depth)
    if listener and not isinstance(pooled, Pooled):
        pooled.__class__ = _reporting_proxy(type(pooled))  # type: ignore[arg-type]
    return listener


def can_report(pooled: PoolProxiedConnection) -> bool:
    """Tell whether the proxy has a ``__dict__`` in which to keep a listener."""
    return type(pooled).__dictoffset__ != 0


def listener_of(pooled: PoolProxiedConnection) -> Listener | None:
    is_ours = isinstance(pooled, Pooled) and pooled.fork_depth == forks.depth
    return pooled.listener if is_ours else None


@cache
def tell_cursors_apart(context_class: type[DefaultExecutionContext]) -> None:
    """Let a pooled connection know when it is SQLAlchemy, and not the app, that takes a cursor."""
    create_cursor = context_class.create_cursor

    @wraps(create_cursor)
    def create_unreported_cursor(context: DefaultExecutionContext) -> Any:
        pooled = context.root_connection.connection
        if not isinstance(pooled, Pooled):
            return create_cursor(context)
        pooled.is_serving_sqlalchemy = True  # type: ignore[misc]
        try:
            return create_cursor(context)
        finally:
            pooled.is_serving_sqlalchemy = False  # type: ignore[misc]

    context_class.create_cursor = create_unreported_cursor  # type: ignore[method-assign, assignment]


@cache
def _reporting_proxy(proxy_class: type) -> type[Pooled]:
    return type(proxy_class.__name__, (Pooled, proxy_class), {"__slots__": ()})


@cache
def _reporting(cursor_class: type) -> type:
    def reporting(name: str) -> Callable[..., Any]:
        method = getattr(cursor_class, name)

        def report(cursor: Any, *args: Any, **options: Any) -> Any:
            pooled, query = _pooled_of_cursor[cursor], next(iter((*args, *options.values())), "")
            if pooled._report(text_of(query, cursor) if name in _TAKE_A_STATEMENT else None):
                return cursor
            try:
                return method(cursor, *args, **options)
            except Exception as error:
                if pooled.listener:
                    pooled.listener.statement_failed(error)
                raise

        return report

    names = (n for n in _TAKE_A_STATEMENT + _TAKE_NO_STATEMENT if hasattr(cursor_class, n))
    methods = {name: reporting(name) for name in names}
    return type(cursor_class.__name__, (cursor_class,), methods | {"__slots__": ()})
