"""``attempt``: what a view can ask of the request that it is running in."""

import json
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, Protocol, cast

import flask
from sqlalchemy import event
from sqlalchemy.orm import Session
from werkzeug.local import LocalProxy

from . import identity
from .callbacks import Callbacks
from .errors import UsageError
from .options import Options, Route
from .runtime import Runtime
from .storage.escapes import deliberate_writes
from .storage.transaction import has_unflushed_changes
from .wire.redaction import refuse_secrets

current_attempt: ContextVar["BaseAttempt | None"] = ContextVar("attempt", default=None)


class Attempt(Protocol):
    """One run of a guarded view."""

    def on_commit(self, function: Callable[[], object], /) -> Callable[[], object]:
        """Run ``function`` after the real commit: at most once, and never after a rollback."""

    def derived_key(self, name: str) -> str:
        """A key for a downstream API, which is the same on every retry of this caller's key."""

    def step(self, name: str, function: Callable[[], Any], /) -> Any:
        """Really commit ``function``'s writes with its JSON result, which a retry gets back."""

    def outside_transaction(self) -> AbstractContextManager[None]:
        """Allow writes through other binds, connections and sessions. A retry repeats them."""


class BaseAttempt:
    """An attempt with no key: its commits are real, and nothing is stored."""

    def __init__(self, runtime: Runtime, request: flask.Request, route: Route, seed: bytes) -> None:
        self._runtime = runtime
        self._sessions = runtime.db.session
        self._route = route
        self._seed = seed
        self.request = request
        self.secrets = route.secrets
        #: The JSON of steps and domain keys, kept only if there are secrets to look for in it.
        self.stored_results: list[str] = []
        self.callbacks = Callbacks()

    def on_commit(self, function: Callable[[], object], /) -> Callable[[], object]:
        self.callbacks.add(function, self._sessions(), self.has_uncommitted_writes())
        return function

    def derived_key(self, name: str) -> str:
        return identity.derived_key(self._seed, name)

    def step(self, name: str, function: Callable[[], Any], /) -> Any:
        try:
            result = encode_result(function(), f"step {name!r}")
        except Exception:
            self._sessions.rollback()
            raise
        # The view may count on this commit, and without a key its writes must not be lost.
        self._sessions.commit()
        return json.loads(result)

    def outside_transaction(self) -> AbstractContextManager[None]:
        return deliberate_writes()

    def absorb(self, options: Options) -> None:
        """Take on an inner ``@idempotent``. It is too late for any option but ``secrets``."""
        route = self._route
        if Route.resolve(route.options | options, self._runtime.settings, []) != route:
            raise UsageError(
                f"An inner @idempotent sets {', '.join(options)}, but this request is already"
                " guarded with other options. Give the outer guard the same ones."
            )
        self.secrets |= frozenset(options.get("secrets", ()))

    def has_uncommitted_writes(self) -> bool:
        return has_unflushed_changes(self._sessions())

    @contextmanager
    def running(self) -> Iterator[None]:
        token = current_attempt.set(self)
        try:
            yield
        finally:
            current_attempt.reset(token)


def encode_result(value: object, what: str) -> str:
    """The first run gets its result back from this text too, so that every run sees the same."""
    try:
        text = flask.json.dumps(value)
    except (TypeError, ValueError) as error:
        raise UsageError(f"The result of {what} must be JSON: {error}.") from error
    if (running := current_attempt.get()) and running.secrets:
        refuse_secrets(json.loads(text), running.secrets, what)
        running.stored_results.append(text)
    return text


def follow_sessions(session_class: type[Session]) -> None:
    """Tell the running attempt's callbacks what becomes of the session's transactions."""
    for name in ("after_flush", "after_commit", "after_soft_rollback"):
        event.listen(session_class, name, _forward(name))


def _forward(name: str) -> Callable[..., None]:
    def listener(session: Session, *details: object) -> None:
        running = current_attempt.get()
        if running is not None and session is running._sessions():
            getattr(running.callbacks, name)(session, *details)

    return listener


def _find_attempt() -> BaseAttempt:
    if running := current_attempt.get():
        return running
    raise UsageError("`attempt` works only inside a view that @idempotent or protect() guards.")


attempt = cast(Attempt, LocalProxy(_find_attempt))
