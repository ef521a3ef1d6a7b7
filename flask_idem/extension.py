"""Defines ``Idempotency``, the extension object."""

from collections.abc import Callable, Coroutine, Iterable, Mapping
from datetime import datetime
from functools import partial
from typing import Any, ParamSpec, Protocol, TypeVar, Unpack, overload

import sqlalchemy as sa
from flask import Blueprint, Flask, current_app
from sqlalchemy.orm import scoped_session, sessionmaker

from .cli import commands
from .commits.sessions import Sessions
from .config.options import AnySession, OnceOptions, Options, Scope, TaskOptions, check_options
from .config.settings import load_settings
from .console.blueprint import build_console
from .contrib.smorest import document_apis
from .errors import UsageError
from .lifecycle.domain_keys import Once, run_once
from .lifecycle.runtime import (
    BUILDER,
    EXTENSION,
    Runtime,
    current_runtime,
    runtime_of,
)
from .operations import cases, history, keys, removal, resolution, stats, tasks
from .operations.arguments import first
from .operations.cases import Choice, RecoveryCase
from .operations.history import Audit, HistoryEntry
from .operations.keys import KeyRecord, OnceRecord
from .operations.removal import Erased
from .operations.tasks import PendingTask, TaskState
from .patches.flask import (
    Added,
    after_each_route,
    check_routes,
    close_sessions_after_teardown,
    install_hooks,
    protect,
)
from .patches.sqlalchemy import listen
from .routing.gate import enter_placed_gate
from .routing.routes import ROUTES, Protection, Routes
from .storage.tables import declare_tables, declare_task_table
from .tasks.outbox import OUTBOX, Outbox, await_first_requests, outbox_of
from .tasks.registry import Registry
from .tasks.task import Task
from .wire.forms import offer_field_to_templates

Target = TypeVar("Target", Flask, Blueprint)
P = ParamSpec("P")
R = TypeVar("R")


class TaskDecorator(Protocol):
    """The type of ``idem.task(...)``. An async function's task returns the awaited result."""

    @overload
    def __call__(self, function: Callable[P, Coroutine[Any, Any, R]], /) -> Task[P, R]: ...
    @overload
    def __call__(self, function: Callable[P, R], /) -> Task[P, R]: ...


class SQLAlchemy(Protocol):
    """The extension object of Flask-SQLAlchemy or of Flask-SQLAlchemy-Lite."""

    @property
    def engine(self) -> sa.Engine: ...


class Idempotency:
    """The Flask extension that makes an app's writes safe to retry.

    Creating it declares our tables, so do that before ``create_all()``. One object can serve many
    apps, and keeps none of them alive::

        idem = Idempotency(db, scope=lambda: g.user.id)
        idem.init_app(app)

    Guard views with ``@idempotent`` or ``protect``. The methods that read or change what is stored
    need an app context.

    :param db: The app's ``SQLAlchemy`` object, from Flask-SQLAlchemy or Flask-SQLAlchemy-Lite, or
        else its ``sessionmaker`` or ``scoped_session``.
    :param scope: A function that returns the authenticated caller's stable id: a str, an int, a
        UUID or a tuple of them. Each caller has keys of their own. If it returns ``None``, the
        request is refused.
    :param metadata: The ``MetaData`` on which to declare our tables. Only Flask-SQLAlchemy has a
        default, ``db.metadata``. There the metadata's bind becomes the main database.
    :param engine: The main database, for a session factory that has no single bind.
    :param app: An app to pass to ``init_app`` at once.
    """

    def __init__(
        self,
        db: SQLAlchemy | sessionmaker[Any] | scoped_session[Any],
        *,
        scope: Callable[[], Scope | None],
        metadata: sa.MetaData | None = None,
        engine: sa.Engine | None = None,
        app: Flask | None = None,
    ) -> None:
        self._sessions = Sessions(db, engine, metadata)
        self._defaults = check_options({"scope": scope})
        self._tables = declare_tables(self._sessions.metadata)
        self._tasks = Registry()
        if app is not None:
            self.init_app(app)

    @property
    def session(self) -> AnySession:
        """The session that ``commit=True``, ``atomic=True``, steps, tasks and ``once`` use.

        It is ``db.session`` or the scoped session. Given a ``sessionmaker``, it is one that we make
        for each app context, and close after the app's teardown functions.
        """
        return self._sessions.handle  # type: ignore[no-any-return]

    def init_app(self, app: Flask) -> None:
        """Attach the extension to an app, and check the app's settings and routes.

        This opens no connection and starts no thread.

        :param app: The app. With Flask-SQLAlchemy, call ``db.init_app`` on it first.
        :raises UsageError: If a setting or a route is wrong. The message says how to fix it.
        """
        sessions = self._sessions
        if sessions.db and app.extensions.get("sqlalchemy") is not sessions.db:
            raise UsageError("Call db.init_app(app) before idem.init_app(app), with the same db.")
        if ROUTES in app.extensions:
            raise UsageError("idem.init_app(app) has already been called for this app.")
        settings = load_settings(app.config)
        app.extensions[BUILDER] = partial(Runtime, app, sessions, self._tables, settings)
        if sessions.db or sessions.find_main_engine():
            runtime_of(app)  # A factory may be bound later, and its mistakes then show later too.
        if not sessions.db:
            close_sessions_after_teardown(app)
        listen()
        app.extensions[ROUTES] = Routes(self._defaults, settings, enter_placed_gate)
        app.extensions[OUTBOX] = Outbox(app, self._tasks)
        install_hooks(app)
        after_each_route(app, partial(_check_and_document_routes, app))
        _check_and_document_routes(app)
        app.context_processor(offer_field_to_templates)
        app.cli.add_command(commands)

    def protect(self, target: Target, **options: Unpack[Options]) -> Target:
        """Guard every POST, PUT, PATCH and DELETE route of an app or a blueprint.

        The key is checked beneath each view's decorators, so they run on replays too. Use
        ``exempt`` to leave a view out.

        :param target: The app or the blueprint, which is also returned.
        :param options: Any option of ``idempotent`` but ``recover``. A blueprint's options override
            its app's, and a view's own ``@idempotent`` overrides both.
        """
        if not isinstance(target, Flask | Blueprint):
            raise UsageError("protect() takes an app or a blueprint. For a view, use @idempotent.")
        if "recover" in options:
            raise UsageError(
                "recover= gives one route's answer, so pass it to that view's @idempotent."
            )
        protect(target, Protection(self._defaults, check_options(options)))
        return target

    def once(
        self, name: str, key: Scope, function: Callable[[], R], /, **options: Unpack[OnceOptions]
    ) -> Once[R]:
        """Run a function at most once for a domain key, such as an order's id.

        The key is written in the current transaction, so it commits or rolls back with the
        function's writes. Later calls get the first result::

            bonus = idem.once("welcome bonus", user.id, lambda: pay_bonus(user))

        A concurrent call waits for that transaction. It may instead fail on a deadlock or a
        serialization error, and should then be retried.

        :param name: The kind of operation. Each name has keys of its own.
        :param key: A str, an int, a UUID or a tuple of them.
        :param function: The work, which is called with no arguments and must not commit. Its result
            is stored, so it must be made of JSON, ``Decimal``, ``UUID``, ``date`` and ``datetime``
            values.
        :param payload: JSON that describes the operation. A known key with a different payload
            raises the policy's ``reused`` error.
        :param retention: How long the key is kept. The default is for ever.
        :param session: The session through which the function writes. The default is
            ``idem.session``.
        :return: The first result as ``value``, and whether this call ran the function as ``ran``.
        """
        return run_once(current_runtime(), name, key, function, options)

    @overload
    def task(self, function: Callable[P, Coroutine[Any, Any, R]], /) -> Task[P, R]: ...
    @overload
    def task(self, function: Callable[P, R], /) -> Task[P, R]: ...
    @overload
    def task(self, /, **options: Unpack[TaskOptions]) -> TaskDecorator: ...
    def task(self, function: Any = None, /, **options: Unpack[TaskOptions]) -> Any:
        """Declare a function as a task, which is retried until it finishes or gives up.

        Use this as a decorator, bare or with options. The first task adds a table, so declare it
        before ``create_all()``::

            @idem.task(retries=5)
            def send_receipt(order_id): ...


            send_receipt.defer(order.id)

        :param function: The function, which may be async.
        :param name: The name under which the task is stored. The default is the function's name.
        :param retries: How many times a failed task is tried again. The default is 20.
        :param backoff: The first pause between tries, which then doubles. The default is a second.
            A function instead gets the number of tries and the error, and returns each pause.
        :param atomic: How the task's commits are treated, as for ``idempotent``.
        :param on_give_up: A task to defer with the same arguments when this one raises ``GiveUp``
            or uses up its retries. This one is then never resumed.
        """
        if function is None:
            return partial(self.task, **options)
        task: Task[Any, Any] = Task(function, options)
        self._tasks.declare(task)
        declare_task_table(self._tables.records.metadata)
        await_first_requests()
        return task

    def lookup(self, caller: Scope, key: str) -> KeyRecord | None:
        """Find out what became of a caller's key.

        :param caller: The caller, as ``scope`` returns it.
        :param key: The idempotency key, without quotes.
        :return: The key's record, or ``None`` if a request with this key would run as a new one.
        """
        return keys.lookup(current_app, caller, key)

    def lookup_once(self, name: str, key: Scope) -> OnceRecord | None:
        """Find the stored result of a domain key.

        :param name: The name that was passed to ``once``.
        :param key: The key that was passed to ``once``.
        :return: The key's record, or ``None`` if ``once`` would run its function.
        """
        return keys.lookup_once(current_runtime(), name, key)

    def stats(self) -> dict[str, int | None]:
        """Count records, reservations, cases and tasks, as ``flask idem stats --json`` does.

        This reads the tables in full, so it is slow on large ones.
        """
        return stats.stats(current_runtime(), outbox_of(current_app).tasks.names)

    def cases(
        self,
        *,
        limit: int | None = None,
        after: RecoveryCase | str | None = None,
        **which: Unpack[Choice],
    ) -> list[RecoveryCase]:
        """List the open recovery cases, oldest first.

        :param limit: The most cases to return. The default is all of them.
        :param after: The last case of the previous page, or its ``cursor``.
        :param route: Only cases of this route, such as ``"POST /payments"`` or ``"task refund"``.
        :param since: Only cases that opened at this time or later. A naive datetime is in UTC.
        :param until: Only cases that opened before this time.
        :param caller: Only cases of this caller, as ``scope`` returns it.
        :param kind: Only cases of this kind: ``"outcome unknown"``, ``"changed steps"``,
            ``"unfinished steps"`` or ``"failed task"``.
        """
        return first(cases.find(current_runtime(), which, after, limit), limit)

    def case(self, case_id: str, /) -> RecoveryCase | None:
        """Return one recovery case, or ``None`` if no open case has this id.

        :param case_id: The case's id, which is 64 hexadecimal digits.
        """
        return cases.find_one(current_runtime(), case_id)

    def tasks(
        self,
        *,
        name: str | None = None,
        state: TaskState | None = None,
        limit: int | None = None,
        after: PendingTask | str | None = None,
    ) -> list[PendingTask]:
        """List the unfinished tasks, in the order in which they are due.

        A task that has failed for good is a recovery case, and is listed by ``cases`` instead.

        :param name: Only tasks of this name.
        :param state: Only tasks in this state: ``"waiting"``, ``"running"`` or ``"retrying"``.
        :param limit: The most tasks to return. The default is all of them.
        :param after: The last task of the previous page, or its ``cursor``.
        """
        return first(tasks.find(current_runtime(), name, state, after), limit)

    def history(
        self,
        *,
        id: str | None = None,
        caller: Scope | None = None,
        limit: int | None = None,
        after: HistoryEntry | str | None = None,
    ) -> list[HistoryEntry]:
        """List what operators have resolved, forgotten and erased, newest first.

        :param id: Only entries about the record or case with this id.
        :param caller: Only entries about this caller, as ``scope`` returns it.
        :param limit: The most entries to return. The default is all of them.
        :param after: The last entry of the previous page, or its ``cursor``.
        """
        return first(history.entries(current_runtime(), id, caller, after), limit)

    def prune_history(self, *, before: datetime) -> int:
        """Delete old entries from the history, and return how many were deleted.

        :param before: Entries from before this time are deleted. A naive datetime is in UTC.
        """
        return history.prune(current_runtime(), before)

    def resolve(
        self,
        case: resolution.Named | Iterable[resolution.Named] | None = None,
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
        session: AnySession | None = None,
        **which: Unpack[Choice],
    ) -> int:
        """Close recovery cases, and return how many were closed.

        Either name the cases or choose them with filters, and give exactly one of ``free``,
        ``discard`` and ``status``::

            idem.resolve(case, status=201, body={"id": 7}, by="ann", reason="It was paid.")

        If ``idem.session`` has uncommitted writes, or is inside ``begin()``, the change joins that
        transaction and you must commit it. Otherwise it commits by itself.

        :param case: A case or a waiting task, its id, or an iterable of those. A ``RecoveryCase``
            that has changed since it was read is not closed.
        :param free: Let the work run again, from after any finished steps. A waiting task runs now.
        :param discard: Drop the task, so that it never runs again. A waiting one that has been
            tried becomes a case instead, without its ``on_give_up``.
        :param status: Declare the work done. Retries get this status, from 200 to 499.
        :param body: The JSON body that goes with ``status``. Bytes are taken to be JSON already.
        :param headers: The headers that go with ``status``.
        :param revision: The ``revision`` of a single case that is named by its id. The case is not
            closed if it has changed since. An id that has been freed before needs it.
        :param by: Who made the decision, for the history.
        :param reason: Why it was made, for the history.
        :param session: A session in whose transaction to make the change. You must commit it.
        :param which: The filters of ``cases``: ``route``, ``since``, ``until``, ``caller`` and
            ``kind``.
        :raises UsageError: If a single case is named and cannot be closed. Among several cases,
            such a one is skipped.
        """
        runtime = current_runtime()
        decision = resolution.decide(free, discard, status, body, headers or {})
        audit = Audit(runtime, by, reason, session)
        return resolution.resolve(runtime, audit, case, revision, which, decision)

    def erase(
        self,
        caller: Scope,
        *,
        by: str | None = None,
        reason: str | None = None,
        session: AnySession | None = None,
    ) -> Erased:
        """Remove everything readable that is stored for a caller.

        Their keys stay used, so a retry is refused and does not run. Their unfinished work can no
        longer be finished. Deferred tasks that are waiting or running are left, and counted in the
        result's ``waiting``. Tasks that cannot be read are counted in its ``unreadable``.

        :param caller: The caller, as ``scope`` returns it. A part of a tuple finds nothing.
        :param by: Who erased the caller, for the history.
        :param reason: Why, for the history.
        :param session: A session in whose transaction to make the change. You must commit it.
        """
        runtime = current_runtime()
        return removal.erase(runtime, Audit(runtime, by, reason, session), caller)

    def erase_once(
        self, name: str, key: Scope, *, by: str | None = None, reason: str | None = None
    ) -> bool:
        """Remove a domain key's result, and return whether the key is known.

        The key stays used, and ``once`` gives ``None`` as its value from then on.

        :param name: The name that was passed to ``once``.
        :param key: The key that was passed to ``once``.
        :param by: Who erased the result, for the history.
        :param reason: Why, for the history.
        """
        runtime = current_runtime()
        return removal.erase_once(runtime, Audit(runtime, by, reason), name, key)

    def forget(
        self,
        caller: Scope,
        key: str | None = None,
        *,
        by: str | None = None,
        reason: str | None = None,
        session: AnySession | None = None,
    ) -> int:
        """Delete a caller's records, and return how many were deleted.

        A retry with a forgotten key runs again, and repeats its writes.

        :param caller: The caller, as ``scope`` returns it.
        :param key: The key to forget. The default is all of the caller's completed requests.
        :param by: Who deleted the records, for the history.
        :param reason: Why, for the history.
        :param session: A session in whose transaction to make the change. You must commit it.
        :raises UsageError: If the key's record is of a running attempt or an unknown outcome.
        """
        runtime = current_runtime()
        audit = Audit(runtime, by, reason, session)
        return removal.forget(
            runtime, audit, removal.forgettable(current_app, runtime, caller, key)
        )

    def close(self, app: Flask) -> None:
        """Stop an app's background jobs and close our connections to its database.

        Call this before dropping a test's database. A later request starts them again.

        :param app: An app on which ``init_app`` has been called.
        """
        outbox_of(app).close()
        if EXTENSION in app.extensions:
            runtime_of(app).close()

    def console(self, *, authorize: Callable[[], object]) -> Blueprint:
        """Build the operator's web console, as a blueprint for the app to register.

        The app needs a ``SECRET_KEY``, because the console keeps a CSRF token in the session.

        :param authorize: A function that is called for every request, and returns the operator's
            name. Anything but a non-empty string gives 403.
        """
        return build_console(authorize)


def _check_and_document_routes(app: Flask, added: Added | None = None) -> None:
    check_routes(app, added)
    document_apis(app)
