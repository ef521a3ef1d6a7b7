"""OpenTelemetry metrics and span attributes. Needs the ``otel`` extra."""

import weakref
from collections.abc import Callable
from functools import partial

from flask import Flask
from opentelemetry import metrics, trace

from .lifecycle.runtime import Runtime, runtime_of
from .operations.stats import count_cases, count_waiting_tasks
from .signals import Outcome, outcome_reached

__all__ = ["instrument"]

_BUCKET_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 60)
_GAUGES = (
    ("idempotency.cases", "{case}", "Recovery cases that wait for an operator.", count_cases),
    ("idempotency.tasks.waiting", "{task}", "Tasks that have yet to finish.", count_waiting_tasks),
)


def instrument(app: Flask, meter_provider: metrics.MeterProvider | None = None) -> None:
    """Count and time the app's guarded requests, and describe each on the current span."""
    meter = metrics.get_meter("flask_idem", meter_provider=meter_provider)
    requests = meter.create_counter("idempotency.requests", "{request}", "Guarded requests.")
    duration = meter.create_histogram(
        "idempotency.duration",
        "s",
        "Time in the guard, the view's included.",
        explicit_bucket_boundaries_advisory=_BUCKET_SECONDS,
    )

    def record(_app: Flask, outcome: Outcome) -> None:
        attributes = {
            "idempotency.outcome": outcome.kind,
            "idempotency.policy": outcome.policy,
            "idempotency.route": outcome.route,
        }
        requests.add(1, attributes)
        duration.record(outcome.seconds, attributes)
        span = trace.get_current_span()
        span.set_attributes(attributes)
        if outcome.record_id:
            span.set_attribute("idempotency.record_id", outcome.record_id)

    app_reference = weakref.ref(app)  # A meter provider outlives the apps of a test suite.

    def observe(count: Callable[[Runtime], int], _options: object) -> list[metrics.Observation]:
        observed = app_reference()
        return [metrics.Observation(count(runtime_of(observed)))] if observed else []

    for name, unit, description, count in _GAUGES:
        meter.create_observable_gauge(name, [partial(observe, count)], unit, description)

    # The signal refers to it weakly, so it lives as long as the app, and a second call replaces it.
    app.extensions["idempotency.otel"] = outcome_reached.connect(record, app)
