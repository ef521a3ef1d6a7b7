"""Hearing what no event announces: a pooled connection's commits, and the driver's own cursors."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from types import SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

from sqlalchemy.pool import PoolProxiedConnection

from ..storage.drivers import Driver

#: Runs a driver's method, given the text that it stands for and the cursor whose count it sets.
Send = Callable[[str, Any, Callable[[], Any]], Any]

#: The methods that run a statement, each with the text that it amounts to if it takes none.
_METHODS: dict[str, str | None] = {
    **dict.fromkeys(("execute", "executemany", "copy", "copy_expert", "stream")),
    "callproc": "CALL",
    "copy_from": "COPY",
    "executescript": "SCRIPT",
}
#: Likewise, those of a connection that use no cursor, and so leave no count.
_CURSORLESS = {"query": None, "run": None, "begin": "BEGIN", "autocommit": "SET autocommit"}
_NO_COUNT = SimpleNamespace(rowcount=-1)

_senders: WeakKeyDictionary[Any, Send] = WeakKeyDictionary()


class Shadows(dict[PoolProxiedConnection, dict[str, Any]]):
    """Methods put in place of a pooled connection's own. SQLite in memory has several at once.

    For each we keep what it had before, which is nothing unless an outer request is watching too.
    """

    def cast(self, pooled: PoolProxiedConnection, methods: dict[str, Any]) -> None:
        own = vars(pooled)
        self[pooled] = dict(zip(methods, map(own.get, methods), strict=True))
        own.update(methods)

    def lift(self) -> None:
        while self:
            pooled, hidden = self.popitem()
            own = vars(pooled)
            for name, method in hidden.items():
                if method is None:
                    del own[name]
                else:
                    own[name] = method


def reporting_methods(raw: Any, driver: Driver, send: Send) -> dict[str, Callable[..., Any]]:
    """Methods for a pooled connection that report the statements which the app sends by them."""

    def cursor(*args: Any, **options: Any) -> Any:
        made = raw.cursor(*args, **options)
        if sys._getframe(1).f_globals.get("__name__", "").startswith("sqlalchemy."):
            return made
        # A subclass and not a proxy, since the drivers' helpers insist on a real cursor.
        made = driver.recast(made, _reporting(made.__class__))
        _senders[made] = send
        return made

    methods: dict[str, Any] = {"cursor": cursor}
    for name in _shortcuts(raw.__class__):
        if name in _METHODS:
            methods[name] = partial(_on_new_cursor, cursor, name)
        elif name in _CURSORLESS:
            methods[name] = partial(_without_cursor, raw, send, name)
        else:
            methods[name] = partial(_transaction, raw, driver, send)
    return methods


@cache
def _shortcuts(connection_class: type) -> list[str]:
    names = *_METHODS, *_CURSORLESS, "transaction"
    return [name for name in names if callable(getattr(connection_class, name, None))]


def _on_new_cursor(cursor: Callable[[], Any], name: str, /, *args: Any, **options: Any) -> Any:
    return getattr(cursor(), name)(*args, **options)


def _without_cursor(raw: Any, send: Send, name: str, /, *args: Any, **options: Any) -> Any:
    run, first = partial(getattr(raw, name), *args, **options), _first(args, options)
    if name == "autocommit" and not first:
        return run()  # It commits only as it is turned on.
    return send(_text(_CURSORLESS[name] or first, raw), _NO_COUNT, run)


@contextmanager
def _transaction(
    raw: Any, driver: Driver, send: Send, /, *args: Any, **options: Any
) -> Iterator[Any]:
    """psycopg's block. Outside a transaction it begins one, and ends that by itself."""
    is_outermost = not driver.in_transaction(raw)
    with raw.transaction(*args, **options) as block:
        ending = "ROLLBACK"
        try:
            yield block
            ending = "ROLLBACK" if block.force_rollback else "COMMIT"
        finally:
            if is_outermost:
                send(ending, _NO_COUNT, lambda: None)


@cache
def _reporting(cursor_class: type) -> type:
    def reporting(name: str) -> Callable[..., Any]:
        method = getattr(cursor_class, name)

        def report(cursor: Any, *args: Any, **options: Any) -> Any:
            query = _METHODS[name] or _first(args, options)
            return _senders[cursor](
                _text(query, cursor), cursor, lambda: method(cursor, *args, **options)
            )

        return report

    methods = {name: reporting(name) for name in _METHODS if hasattr(cursor_class, name)}
    return type(cursor_class.__name__, (cursor_class,), methods | {"__slots__": ()})


def _first(args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    return next(iter((*args, *options.values())), "")


def _text(query: Any, cursor: Any) -> str:
    if isinstance(query, bytes | bytearray):
        return query.decode(errors="replace")
    return str(query.as_string(cursor) if hasattr(query, "as_string") else query)
