"""Lets a retry settle its own case, by running the view's ``recover`` function in its place.

That is an ordinary attempt, under a reservation and the fence, except that it only looks. The first
attempt may merely be frozen, so whatever this one wrote could be written twice.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from flask import current_app
from werkzeug.wrappers import Response

from ..lifecycle.attempt import Attempt
from ..lifecycle.context import running_attempt
from ..routing.duplicates import error_for
from ..routing.gate import turn_back
from ..routing.marks import View
from ..routing.placement import gated
from .cases import RecoveryCase, describe

Recover = Callable[[RecoveryCase], Any]


def recovering(view: View, recover: Recover) -> View:
    """Wrap ``view`` so that ``recover`` runs in its place, for an attempt that has found a case."""
    is_awaited = inspect.iscoroutinefunction(view) and inspect.iscoroutinefunction(recover)

    def enter(call: Callable[[], Any]) -> Any:
        attempt = running_attempt()
        if attempt is None or not attempt.state.is_recovery or attempt.state.is_in_recover:
            return call()
        if is_awaited:
            return on_event_loop(attempt)
        with _in_recover(attempt):
            return _judged(attempt, current_app.ensure_sync(recover)(_case_of(attempt)))

    async def on_event_loop(attempt: Attempt) -> Any:
        with _in_recover(attempt):
            return _judged(attempt, await recover(_case_of(attempt)))

    return gated(view, enter)


def _case_of(attempt: Attempt) -> RecoveryCase:
    store, operation = attempt.runtime.store, attempt.operation
    assert operation is not None
    read = partial(store.cases.read_one, operation.id)
    stored = attempt.router.run_at_gate(lambda pooled: store.database.on(pooled, read))
    # A task's case is for its worker or an operator, and so are steps that have changed.
    if (
        stored.task
        or not stored.unsettled
        or (case := describe(store, stored)).kind != "outcome unknown"
    ):
        raise error_for(attempt.terms.policy, "outcome_unknown")
    return case


def _judged(attempt: Attempt, result: Any) -> Any:
    """Return a result that settles the case. No decorator has yet made a response of it."""
    attempt.check_recovery()
    parts = result if isinstance(result, tuple) else (result,)
    statuses = [part for part in parts[1:2] if isinstance(part, int | str)]
    statuses += [part.status_code for part in parts[:1] if isinstance(part, Response)]
    is_nothing = not result or parts[0] is None or parts[0] is False
    if is_nothing or (statuses and Response(status=statuses[0]).status_code >= 500):
        raise error_for(attempt.terms.policy, "outcome_unknown")
    attempt.state.has_recovered = True
    return result


@contextmanager
def _in_recover(attempt: Attempt) -> Iterator[None]:
    attempt.state.is_in_recover, attempt.state.has_recovered = True, False
    try:
        yield
    except Exception as error:
        turn_back(error)
    finally:
        attempt.state.is_in_recover = False
