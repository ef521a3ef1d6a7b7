"""The extension object, which is shared by apps and keeps none of them."""

from collections.abc import Callable, Coroutine, Iterable, Mapping
from datetime import datetime
from functools import partial
from typing import Any, ParamSpec, Protocol, TypeVar, Unpack, overload
from weakref import WeakSet

import sqlalchemy as sa
from flask import Blueprint, Flask, current_app

from .cli import commands
from .config.options import OnceOptions, Options, Scope, TaskOptions, check_options
from .config.settings import Settings, load_settings
from .console.blueprint import build_console
from .contrib.smorest import document_apis
from .errors import UsageError
from .lifecycle import events
from .lifecycle.domain_keys import Once, run_once
from .lifecycle.runtime import EXTENSION, Runtime, current_runtime, runtime_of
from .operations import cases, history, keys, removal, resolution, stats, tasks
from .operations.arguments import first
from .operations.cases import Choice, RecoveryCase
from .operations.history import Audit, HistoryEntry
from .operations.keys import KeyRecord, OnceRecord
from .operations.removal import Erased
from .operations.tasks import PendingTask, TaskState
from .routing import hooks
from .routing.gate import enter_placed_gate
from .routing.routes import ROUTES, Protection, Routes
from .storage.tables import Tables, declare_tables, declare_task_table
from .tasks.outbox import OUTBOX, Outbox, outbox_of
from .tasks.registry import Registry
from .tasks.task import Task
from .wire.forms import offer_field_to_templates

Target = TypeVar("Target", Flask, Blueprint)
P = ParamSpec("P")
R = TypeVar("R")


class TaskDecorator(Protocol):
    """What ``@idem.task(...)`` returns. An async function's task gives the awaited result."""

    @overload
    def __call__(self, function: Callable[P, Coroutine[Any, Any, R]], /) -> Task[P, R]: ...
    @overload
    def __call__(self, function: Callable[P, R], /) -> Task[P, R]: ...


class SQLAlchemy(Protocol):
    """The extension object of Flask-SQLAlchemy or of Flask-SQLAlchemy-Lite."""

    @property
    def engine(self) -> sa.Engine: ...


class Idempotency:
    """Declares our tables on ``metadata``, so create it before ``create_all()``.

    That is ``db.metadata`` unless another is given. Flask-SQLAlchemy-Lite's ``db`` has none. The
    metadata of another bind makes that bind the main database.
    ``scope`` returns the authenticated caller's stable id, or ``None`` if there is no caller.
    """

    def __init__(
        self,
        db: SQLAlchemy,
        *,
        scope: Callable[[], Scope | None],
        metadata: sa.MetaData | None = None,
        app: Flask | None = None,
    ) -> None:
        if not hasattr(type(db), "engines"):
            raise UsageError(
                "The first argument is the app's SQLAlchemy object, from Flask-SQLAlchemy or"
                " Flask-SQLAlchemy-Lite."
            )
        self._db = db
        self._defaults = check_options({"scope": scope})
        self._tables = declare_tables(_choose_metadata(db, metadata))
        self._tasks = Registry()
        self._outboxes: WeakSet[Outbox] = WeakSet()
        if app is not None:
            self.init_app(app)

    def init_app(self, app: Flask) -> None:
        """Check the app's settings and routes, and attach to it. Nothing connects or starts yet."""
        if app.extensions.get("sqlalchemy") is not self._db:
            raise UsageError("Call db.init_app(app) before idem.init_app(app), with the same db.")
        if EXTENSION in app.extensions:
            raise UsageError("idem.init_app(app) has already been called for this app.")
        settings = load_settings(app.config)
        app.extensions[EXTENSION] = _new_runtime(app, self._db, self._tables, settings)
        events.listen()
        app.extensions[ROUTES] = Routes(self._defaults, settings, enter_placed_gate)
        app.extensions[OUTBOX] = outbox = Outbox(app, self._tasks)
        self._outboxes.add(outbox)
        hooks.install_hooks(app)
        hooks.after_each_route(app, partial(_take_stock, app))
        _take_stock(app)
        app.context_processor(offer_field_to_templates)
        app.cli.add_command(commands)

    def protect(self, target: Target, **options: Unpack[Options]) -> Target:
        """Guard every POST, PUT, PATCH and DELETE of an app or a blueprint."""
        if not isinstance(target, Flask | Blueprint):
            raise UsageError("protect() takes an app or a blueprint. For a view, use @idempotent.")
        hooks.protect(target, Protection(self._defaults, check_options(options)))
        return target

    def once(
        self, name: str, key: Scope, function: Callable[[], R], /, **options: Unpack[OnceOptions]
    ) -> Once[R]:
        """Run ``function`` once per ``name`` and ``key``, in the caller's transaction.

        :param payload: JSON that goes with the key. Another one under a known key raises the
            policy's ``reused`` error.
        :param retention: How long the key is kept. The default is for ever.
        """
        return run_once(current_runtime(), name, key, function, options)

    @overload
    def task(self, function: Callable[P, Coroutine[Any, Any, R]], /) -> Task[P, R]: ...
    @overload
    def task(self, function: Callable[P, R], /) -> Task[P, R]: ...
    @overload
    def task(self, /, **options: Unpack[TaskOptions]) -> TaskDecorator: ...
    def task(self, function: Any = None, /, **options: Unpack[TaskOptions]) -> Any:
        """Declare a task. The first adds a table, so declare it before ``create_all()``.

        :param name: What a waiting task is known by. The default is the function's name.
        :param retries: How many times it is tried again. The default is 20.
        :param backoff: The first pause between tries, which then doubles. The default is a second.
        :param atomic: The mode of its own commits, as for a view.
        :param on_give_up: A task that is deferred with the same arguments when this one raises
            ``GiveUp`` or has used up its retries. This one is then never resumed.
        """
        if function is None:
            return partial(self.task, **options)
        task: Task[Any, Any] = Task(function, options)
        self._tasks.declare(task)
        declare_task_table(self._tables.records.metadata)
        for outbox in self._outboxes:
            outbox.await_first_request()
        return task

    def lookup(self, caller: Scope, key: str) -> KeyRecord | None:
        """What became of a caller's key. ``None`` means that a request with it would run anew."""
        return keys.lookup(current_app, caller, key)

    def lookup_once(self, name: str, key: Scope) -> OnceRecord | None:
        """Find a domain key. ``None`` means that ``once`` would run its function."""
        return keys.lookup_once(current_runtime(), name, key)

    def stats(self) -> dict[str, int | None]:
        """Count records, reservations and tasks. This reads the tables in full."""
        return stats.stats(current_runtime(), outbox_of(current_app).tasks.names)

    def cases(
        self,
        *,
        limit: int | None = None,
        after: RecoveryCase | str | None = None,
        **which: Unpack[Choice],
    ) -> list[RecoveryCase]:
        """List the open recovery cases, oldest first. ``after`` is the last one of a page."""
        return first(cases.find(current_runtime(), which, after, limit), limit)

    def case(self, case_id: str, /) -> RecoveryCase | None:
        """Find one open recovery case."""
        return cases.find_one(current_runtime(), case_id)

    def tasks(
        self,
        *,
        name: str | None = None,
        state: TaskState | None = None,
        limit: int | None = None,
        after: PendingTask | str | None = None,
    ) -> list[PendingTask]:
        """List the tasks that wait, run or retry, in the order in which they are due."""
        return first(tasks.find(current_runtime(), name, state, after), limit)

    def history(
        self,
        *,
        id: str | None = None,
        caller: Scope | None = None,
        limit: int | None = None,
        after: HistoryEntry | str | None = None,
    ) -> list[HistoryEntry]:
        """List what operators have resolved, forgotten and erased, newest first."""
        return first(history.entries(current_runtime(), id, caller, after), limit)

    def prune_history(self, *, before: datetime) -> int:
        """Delete the history's entries from before a time, and return how many."""
        return history.prune(current_runtime(), before)

    def resolve(
        self,
        case: RecoveryCase | str | Iterable[RecoveryCase | str] | None = None,
        /,
        *,
        free: bool = False,
        discard: bool = False,
        status: int | None = None,
        body: Any = None,
        headers: Mapping[str, str] | None = None,
        revision: str | None = None,
        by: str | None = None,
        reason: str | None = None,
        **which: Unpack[Choice],
    ) -> int:
        """Close cases, and return how many. Name them, or choose them as ``cases`` does.

        ``free=True`` lets the work run again, and ``discard=True`` drops a task. A ``status`` says
        that the work is done, and is what retries get, with ``body`` as JSON. A case that has
        changed since it was read is refused. For one that is named by its id, pass ``revision``.
        """
        runtime, how = (
            current_runtime(),
            resolution.decide(free, discard, status, body, headers or {}),
        )
        audit = Audit(runtime, by, reason)
        return resolution.resolve(runtime, audit, case, revision, which, how)

    def erase(self, caller: Scope, *, by: str | None = None, reason: str | None = None) -> Erased:
        """Remove everything readable that is stored for a caller. Their keys stay used."""
        runtime = current_runtime()
        return removal.erase(runtime, Audit(runtime, by, reason), caller)

    def erase_once(
        self, name: str, key: Scope, *, by: str | None = None, reason: str | None = None
    ) -> bool:
        """Blank a domain key's result, and return whether the key is known. It stays used."""
        runtime = current_runtime()
        return removal.erase_once(runtime, Audit(runtime, by, reason), name, key)

    def forget(
        self,
        caller: Scope,
        key: str | None = None,
        *,
        by: str | None = None,
        reason: str | None = None,
    ) -> int:
        """Delete a key's record, or all of a caller's completed ones. A retry then runs again."""
        runtime = current_runtime()
        audit = Audit(runtime, by, reason)
        return removal.forget(
            runtime, audit, removal.forgettable(current_app, runtime, caller, key)
        )

    def close(self, app: Flask) -> None:
        """Stop the app's background jobs and close our connections, until its next request."""
        outbox_of(app).close()
        runtime_of(app).close()

    def console(self, *, authorize: Callable[[], object]) -> Blueprint:
        """Build the operator's pages, as a blueprint for the app to register.

        :param authorize: Called for every request, to return the operator's name. Anything but a
            non-empty string gives 403.
        """
        return build_console(self, authorize)


def _choose_metadata(db: SQLAlchemy, given: object) -> sa.MetaData:
    metadata = getattr(db, "metadata", None) if given is None else given
    if not isinstance(metadata, sa.MetaData):
        raise UsageError(
            "Pass the MetaData that holds the app's models, as in Idempotency(db,"
            " metadata=Model.metadata, ...), so that create_all() and Alembic see our tables."
        )
    return metadata


def _new_runtime(app: Flask, db: SQLAlchemy, tables: Tables, settings: Settings) -> Runtime:
    try:
        with app.app_context():
            return Runtime(app, db, tables, settings)
    except KeyError:
        bind = tables.records.metadata.info.get("bind_key")
        setting = "SQLALCHEMY_DATABASE_URI" if bind is None else f"SQLALCHEMY_BINDS[{bind!r}]"
        raise UsageError(
            f"The database that has our tables needs a synchronous engine. Set {setting}, or"
            ' SQLALCHEMY_ENGINES["default"] for Flask-SQLAlchemy-Lite.'
        ) from None


def _take_stock(app: Flask, added: hooks.Added | None = None) -> None:
    hooks.check_routes(app, added)
    document_apis(app)
