"""Reports OpenTelemetry metrics and spans. It needs the ``otel`` extra."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from time import monotonic
from weakref import WeakKeyDictionary

from flask import Flask
from sqlalchemy.exc import DBAPIError

from .database.database import Deadlines
from .database.failures import first_line
from .errors import UsageError
from .jobs.worker import Ending, TryResult
from .lifecycle.runtime import runtime_of
from .operations.stats import Census, Group, census
from .signals import Outcome, log, outcome_reached
from .tasks.runs import route_of
from .tasks.tries import OBSERVER

try:
    from opentelemetry import metrics, trace
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
except ImportError as error:
    # Not only ModuleNotFoundError: another package may provide the namespace without the API.
    raise ModuleNotFoundError(
        "flask_idem.otel needs OpenTelemetry. Install flask_idem with its `otel` extra, which adds"
        " opentelemetry-api.",
        name=error.name,
    ) from error

__all__ = ["instrument"]

_BUCKET_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 60)
#: These deadlines add up to well under the 10 seconds that a metrics collection has by default.
_CENSUS_DEADLINES = Deadlines(3, 1)
#: Gauges that are read within this time of a census count as one collection, and share it.
_SAME_COLLECTION_SECONDS = 1.0
#: Each gauge's name, unit and description, then the ``Census`` and ``Group`` fields that it reads.
_GAUGES = (
    ("cases", "{case}", "Recovery cases that wait for an operator.", "cases", "count"),
    ("cases.age", "s", "How long the oldest case has been open.", "cases", "oldest_seconds"),
    ("tasks.waiting", "{task}", "Tasks that have yet to finish.", "tasks", "count"),
    ("tasks.age", "s", "How long the most delayed task has been due.", "tasks", "oldest_seconds"),
)
_TASK_OUTCOMES = {
    Ending.DONE: "finished",
    Ending.DISMISSED: "finished",
    Ending.POSTPONED: "postponed",
    Ending.FAILED: "failed",
}


#: Each instrumented app's meter provider. ``None`` stands for the global one.
_instrumented: WeakKeyDictionary[Flask, metrics.MeterProvider | None] = WeakKeyDictionary()


def instrument(
    app: Flask,
    meter_provider: metrics.MeterProvider | None = None,
    tracer_provider: trace.TracerProvider | None = None,
) -> None:
    """Report an app's guarded requests, task runs, open cases and waiting tasks to OpenTelemetry.

    :param app: An app that uses the extension.
    :param meter_provider: The provider for metrics. The default is the global one.
    :param tracer_provider: The provider for the spans of tasks. The default is the global one.
    """
    meter = metrics.get_meter("flask_idem", meter_provider=meter_provider)
    tracer = trace.get_tracer("flask_idem", tracer_provider=tracer_provider)
    _instrument_requests(app, meter)
    runs = meter.create_counter("idempotency.task.runs", "{run}", "Tries of tasks by workers.")
    app.extensions[OBSERVER] = partial(_observe_try, tracer, runs)
    _instrumented[app] = meter_provider
    # The SDK keeps only an instrument's first callback, so each has to report all the apps.
    gauges = _Gauges(meter_provider)
    for name, unit, description, part, field in _GAUGES:
        observe = partial(gauges.observe, part, field)
        meter.create_observable_gauge(f"idempotency.{name}", [observe], unit, description)


def _instrument_requests(app: Flask, meter: metrics.Meter) -> None:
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

    # The signal holds its listener weakly. Kept here, the listener lives as long as the app, and
    # instrumenting the app again replaces it.
    app.extensions["idempotency.otel"] = outcome_reached.connect(record, app)


def _observe_try(
    tracer: trace.Tracer,
    runs: metrics.Counter,
    name: str,
    traceparent: str | None,
    run: Callable[[], TryResult],
) -> TryResult:
    """Run one try of a task in a span that links to the trace which deferred it, and count it."""
    deferring = TraceContextTextMapPropagator().extract({"traceparent": traceparent or ""})
    origin = trace.get_current_span(deferring).get_span_context()
    links, route = [trace.Link(origin)] if traceparent and origin.is_valid else [], route_of(name)
    with tracer.start_as_current_span(route, kind=trace.SpanKind.CONSUMER, links=links) as span:
        result = run()
        attributes = {
            "idempotency.route": route,
            "idempotency.outcome": _TASK_OUTCOMES[result.ending],
        }
        runs.add(1, attributes)
        span.set_attributes(attributes)
        if result.ending is Ending.FAILED:
            span.set_status(trace.StatusCode.ERROR)
        return result


class _Gauges:
    """Supplies the values of one provider's gauges, by counting once for each collection."""

    def __init__(self, provider: metrics.MeterProvider | None) -> None:
        self._provider = provider
        self._censuses: list[Census] = []
        self._taken_at = 0.0
        #: The gauges that have reported this census. If one asks again, a new collection has begun.
        self._already_reported: set[tuple[str, str]] = set()
        #: Every kind and route reported so far. One that is gone is reported as 0, or it would
        #: seem to keep its last value.
        self._seen: dict[str, set[tuple[str, str]]] = {"cases": set(), "tasks": set()}

    def observe(self, part: str, field: str, _options: object) -> Iterator[metrics.Observation]:
        is_stale = monotonic() > self._taken_at + _SAME_COLLECTION_SECONDS
        if is_stale or (part, field) in self._already_reported:
            self._censuses, self._already_reported = self._take_censuses(), set()
            self._taken_at = monotonic()
        self._already_reported.add((part, field))
        if not self._censuses:
            return
        now: Counter[tuple[str, str]] = Counter()
        for each in self._censuses:
            groups: list[Group] = getattr(each, part)
            values = Counter({(g.kind, g.route): getattr(g, field) for g in groups})
            self._seen[part].update(values)
            now = now + values if field == "count" else now | values
        if not self._seen[part]:
            yield metrics.Observation(0)  # No data would look like an outage.
        for kind, route in self._seen[part]:
            attributes = {"idempotency.kind": kind, "idempotency.route": route}
            yield metrics.Observation(now[kind, route], attributes)

    def _take_censuses(self) -> list[Census]:
        """Count in each database once, however many apps share it."""
        default, censuses = metrics.get_meter_provider(), {}
        for app, provider in list(_instrumented.items()):
            if (provider or default) is (self._provider or default):
                database = (runtime := runtime_of(app)).store.database
                try:
                    counted = database.together(partial(census, runtime), _CENSUS_DEADLINES)
                    censuses[database.location] = counted
                except (DBAPIError, UsageError) as error:
                    log.warning("Cases and tasks could not be counted: %r", first_line(error))
        return list(censuses.values())
