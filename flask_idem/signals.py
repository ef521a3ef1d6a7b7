"""Tells listeners and the log what became of each guarded request, and of each new case."""

import logging
from dataclasses import dataclass
from typing import Literal

from blinker import Namespace, Signal
from flask import Flask

from .errors import CaseKindName, Reason

log = logging.getLogger("flask_idem")

Kind = Literal["completed", "replayed", "refused", "failed", "unprotected"] | Reason

#: Sent once for each request that reaches a guard, as ``listener(app, outcome=outcome)``.
outcome_reached = Namespace().signal("idempotency-outcome-reached")
#: Sent by a process that sees a case open, as ``listener(app, case=case)``.
case_opened = Namespace().signal("idempotency-case-opened")


@dataclass(frozen=True, slots=True)
class Outcome:
    """How one guarded request ended. It holds no key, caller or body."""

    kind: Kind
    #: The method and URL rule, such as ``POST /orders/<int:id>/void``.
    route: str
    policy: str
    #: ``None`` if the request ended in an exception that the app has yet to render.
    status: int | None
    #: The id that ``flask idem show --id`` takes, once the key has been read.
    record_id: str | None
    seconds: float
    #: The message of the ``UsageError`` that failed the request, if one did.
    mistake: str | None = None


@dataclass(frozen=True, slots=True)
class OpenedCase:
    """A new recovery case. It holds no key, caller or body: ``idem.case(id)`` has the rest."""

    id: str
    kind: CaseKindName
    route: str


def has_audience() -> bool:
    return bool(outcome_reached.receivers) or log.isEnabledFor(logging.INFO)


def announce(app: Flask, outcome: Outcome) -> None:
    log.info(
        "%s: %s (status %s, record %s)",
        outcome.route,
        outcome.kind,
        outcome.status,
        outcome.record_id,
        extra={"idempotency": outcome},
    )
    _send(outcome_reached, "outcome_reached", app, outcome=outcome)


def announce_case(app: Flask, case: OpenedCase) -> None:
    if case_opened.receivers:  # With none, the app's teardown functions need not run.
        with app.app_context():
            _send(case_opened, "case_opened", app, case=case)


def _send(signal: Signal, name: str, app: Flask, **arguments: object) -> None:
    # Signal.send would stop at the first listener that raises.
    for listener in signal.receivers_for(app):
        try:
            app.ensure_sync(listener)(app, **arguments)
        except Exception:
            log.exception("A listener of %s failed.", name)
