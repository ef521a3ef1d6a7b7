"""Defines the signals that report each guarded request's outcome and each new recovery case."""

import logging
from dataclasses import dataclass
from typing import Literal

from blinker import Namespace, Signal
from flask import Flask

from .errors import CaseKindName, Reason

log = logging.getLogger("flask_idem")

Kind = (
    Literal["completed", "recovered", "replayed", "refused", "failed", "unprotected", "ignored"]
    | Reason
)

outcome_reached = Namespace().signal(
    "idempotency-outcome-reached",
    doc="Sent once for each request that reaches a guard, as ``listener(app, outcome=outcome)``.",
)
case_opened = Namespace().signal(
    "idempotency-case-opened",
    doc="Sent by a process that sees a recovery case open, as ``listener(app, case=case)``.",
)


@dataclass(frozen=True, slots=True)
class Outcome:
    """Describes how one guarded request ended. It holds no key, caller or body.

    :param kind: ``"completed"``, ``"recovered"`` (by ``recover``), ``"replayed"``, ``"refused"``
        (under 500, and not stored), ``"failed"``, ``"unprotected"`` (no key was sent),
        ``"ignored"`` (a key was sent, and the route stores none), or the ``reason`` of the guard's
        error.
    :param route: The method and URL rule, such as ``POST /orders/<int:id>/void``.
    :param policy: The name of the route's policy.
    :param status: The response's status, or ``None`` if the request ended in an exception that the
        app has yet to render.
    :param record_id: The id that ``flask idem show --id`` takes, or ``None`` if no key was read.
    :param seconds: The time spent in the guard, which includes the view.
    :param mistake: The message of the ``UsageError`` that failed the request, if one did.
    """

    kind: Kind
    route: str
    policy: str
    status: int | None
    record_id: str | None
    seconds: float
    mistake: str | None = None


@dataclass(frozen=True, slots=True)
class OpenedCase:
    """Identifies a new recovery case. It holds no key, caller or body.

    :param id: The id with which ``idem.case`` finds the details.
    :param kind: The kind of case, such as ``"outcome unknown"``.
    :param route: The method and URL rule, or ``task`` and a task's name.
    """

    id: str
    kind: CaseKindName
    route: str


def are_outcomes_wanted() -> bool:
    """Return whether a listener or the log wants outcomes. If not, none need be built."""
    return bool(outcome_reached.receivers) or log.isEnabledFor(logging.INFO)


def announce(app: Flask, outcome: Outcome) -> None:
    """Log a request's outcome, and send ``outcome_reached``."""
    log.info(
        "%s: %s (status %s, record %s)",
        outcome.route,
        outcome.kind,
        outcome.status,
        outcome.record_id,
        extra={"idempotency": outcome},
    )
    _send_to_each_listener(outcome_reached, "outcome_reached", app, outcome=outcome)


def announce_case(app: Flask, case: OpenedCase) -> None:
    """Send ``case_opened``, in an app context of its own."""
    if case_opened.receivers:  # A needless context would still run the app's teardown functions.
        with app.app_context():
            _send_to_each_listener(case_opened, "case_opened", app, case=case)


def _send_to_each_listener(signal: Signal, name: str, app: Flask, **arguments: object) -> None:
    """Call every listener and log its errors. ``Signal.send`` would stop at the first error."""
    for listener in signal.receivers_for(app):
        try:
            app.ensure_sync(listener)(app, **arguments)
        except Exception:
            log.exception("A listener of %s failed.", name)
