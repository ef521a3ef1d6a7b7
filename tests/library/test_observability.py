import dataclasses

import pytest
from flask import abort, request
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider

from flask_idem import outcome_reached
from flask_idem.otel import instrument
from tests.support.bank import KEY, is_replay

pytestmark = pytest.mark.databases("memory")


def test_each_request_sends_one_frozen_outcome(bank, caplog):
    caplog.set_level("INFO", "flask_idem")
    outcomes = []
    bank.route("/<name>")(lambda name: abort(request.json) if name == "fail" else {})
    bank.route("/optional", required=False)(dict)
    with outcome_reached.connected_to(lambda _, outcome: outcomes.append(outcome), bank.app):
        bank.post("/fail", json=404), bank.post("/fail", json=500)
        bank.post("/forged%0Aline"), bank.post("/forged%0Aline"), bank.post(json={})
        bank.post(key=None), bank.post(key=""), bank.post(caller=None)
        bank.post("/optional", key=None)
    assert [(outcome.kind, outcome.status) for outcome in outcomes] == [
        ("refused", 404),
        ("failed", 500),
        ("completed", 200),
        ("replayed", 200),
        ("reused", 422),
        ("missing", 400),
        ("malformed", 400),
        ("unauthenticated", 401),
        ("unprotected", 200),
    ]
    assert (outcomes[2].route, outcomes[2].policy) == ("POST /<name>", "DEFAULT")
    assert bank.cli("show", "--id", outcomes[2].record_id).exit_code == 0
    assert [record.idempotency for record in caplog.records] == outcomes
    assert not any(text in caplog.text for text in (KEY, "forged"))
    with pytest.raises(dataclasses.FrozenInstanceError):
        outcomes[0].kind = "completed"


def test_a_failing_listener_changes_nothing(bank, caplog):
    heard = []
    bank.route()(bank.pay)
    with (
        outcome_reached.connected_to(lambda _, outcome: 1 / 0),
        outcome_reached.connected_to(lambda _, outcome: heard.append(outcome.kind)),
    ):
        assert bank.post().status_code == 201
        assert is_replay(bank.post())
    assert heard == ["completed", "replayed"]
    assert "ZeroDivisionError" in caplog.text


def metrics_of(reader):
    return reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics


def test_opentelemetry(bank):
    reader = InMemoryMetricReader()
    instrument(bank.app, MeterProvider([reader]))
    bank.route()(bank.pay)
    bank.post(), bank.post()
    with TracerProvider().get_tracer("test").start_as_current_span("request") as span:
        bank.post()
    assert span.attributes["idempotency.outcome"] == "replayed"
    assert len(span.attributes["idempotency.record_id"]) == 64
    counter, histogram, *_ = metrics_of(reader)
    counts = {p.attributes["idempotency.outcome"]: p.value for p in counter.data.data_points}
    assert counts == {"completed": 1, "replayed": 2}
    assert sum(point.count for point in histogram.data.data_points) == 3


def test_gauges(bank):
    reader = InMemoryMetricReader()
    instrument(bank.app, MeterProvider([reader]))
    mail = bank.task(lambda: None)
    bank.route()(lambda: mail.defer() or mail.defer() or (bank.pay() and abort(500)))
    bank.post()
    gauges = {metric.name: metric.data.data_points[0].value for metric in metrics_of(reader)[2:]}
    assert gauges == {"idempotency.cases": 1, "idempotency.tasks.waiting": 2}
