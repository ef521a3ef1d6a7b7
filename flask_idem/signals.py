"""What became of each guarded request, for listeners and for the log."""

import logging
from dataclasses import dataclass
from typing import Literal

from blinker import Namespace
from flask import Flask

from .errors import Reason

log = logging.getLogger("flask_idem")

Kind = Literal["completed", "replayed", "refused", "failed", "unprotected"] | Reason

#: Sent once for each request that reaches a guard, as ``listener(app, outcome=outcome)``.
outcome_reached = Namespace().signal("idempotency-outcome-reached")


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
    # Signal.send would stop at the first listener that raises.
    for listener in outcome_reached.receivers_for(app):
        try:
            app.ensure_sync(listener)(app, outcome=outcome)
        except Exception:
            log.exception("A listener of outcome_reached failed.")
