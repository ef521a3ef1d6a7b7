import dataclasses
import threading
from contextlib import closing
from datetime import timedelta

import pytest
from flask import abort, request
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import Gauge, InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from flask_idem import GiveUp, attempt, case_opened, otel, outcome_reached, policies
from flask_idem.database.database import Deadlines
from flask_idem.otel import instrument
from tests.support.bank import KEY, THREE, Bank, is_replay
from tests.support.proxy import Proxy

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


@pytest.mark.parametrize(
    ("policy", "is_replay_on"), [("DEFAULT", False), ("TANITAR", True), ("BODY", False)]
)
def test_a_key_that_is_ignored_is_told_from_none(make_bank, policy, is_replay_on):
    bank, kinds = make_bank(IDEMPOTENCY_REPLAY_ENABLED=is_replay_on), []
    in_body = dataclasses.replace(policies.DEFAULT, key=policies.BodyField("key"))
    bank.route(required=False, policy=policies.BUILT_IN.get(policy, in_body))(dict)
    with outcome_reached.connected_to(lambda _, outcome: kinds.append(outcome.kind), bank.app):
        bank.post(json={"key": KEY}), bank.post(key=None)
    assert kinds == ["ignored", "unprotected"]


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


def gauges_of(reader):
    return {
        (metric.name.removeprefix("idempotency."), *point.attributes.values()): point.value
        for metric in metrics_of(reader)
        if isinstance(metric.data, Gauge)
        for point in metric.data.data_points
    }


@pytest.mark.databases("memory", "psycopg2", "pg8000", *THREE)
def test_gauges_are_by_kind_and_route_and_fall_to_zero(bank):
    reader = InMemoryMetricReader()
    instrument(bank.app, MeterProvider([reader]))
    assert gauges_of(reader)[("cases",)] == 0
    flaky = bank.task(lambda: 1 / 0, name="flaky", backoff=timedelta(hours=1))
    hopeless = bank.task(lambda: 1 / 0, name="hopeless", retries=0)
    mail = bank.task(lambda: None, name="mail").using(delay=timedelta(hours=1))

    @bank.route()
    def view():
        for task in (flaky, hopeless, mail, mail):
            task.defer()
        return bank.pay() and abort(500)

    names = iter(["hold", "renamed"])
    bank.route("/steps")(lambda: attempt.step(next(names), dict) or abort(502))
    bank.post(), bank.post("/steps", key="s"), bank.post("/steps", key="s"), bank.work()
    bank.sql("UPDATE idempotency_records SET written_at = written_at - 1e6")
    gauges = gauges_of(reader)
    assert {key: count for key, count in gauges.items() if not key[0].endswith("age")} == {
        ("cases", "outcome unknown", "POST /pay"): 1,
        ("cases", "changed steps", "POST /steps"): 1,
        ("cases", "failed task", "task hopeless"): 1,
        ("tasks.waiting", "retrying", "task flaky"): 1,
        ("tasks.waiting", "waiting", "task mail"): 2,
    }
    assert 1000 <= gauges["cases.age", "outcome unknown", "POST /pay"] < 2000
    assert gauges["tasks.age", "waiting", "task mail"] == 0
    bank.cli("resolve", "--route", "POST /pay", "--status", "200", "--yes")
    assert gauges_of(reader)["cases", "outcome unknown", "POST /pay"] == 0


@pytest.mark.databases("postgresql")
def test_a_collection_gives_up_on_a_database_that_hangs(database_url, monkeypatch, caplog):
    monkeypatch.setattr(otel, "_CENSUS_DEADLINES", Deadlines(0.2, 0.2))
    released, reader = threading.Event(), InMemoryMetricReader()
    with Proxy(database_url) as proxy, closing(Bank(proxy.url)) as bank:
        instrument(bank.app, MeterProvider([reader]))
        assert gauges_of(reader)[("cases",)] == 0
        with proxy.watching(lambda *_: released.wait(60)):
            try:
                assert reader.get_metrics_data() is None
            finally:
                released.set()
        assert caplog.text.count("could not be counted") == 1
        assert gauges_of(reader)[("cases",)] == 0


def test_each_try_is_counted_and_has_a_span_that_links_to_the_deferring_trace(bank):
    reader, spans, traces = InMemoryMetricReader(), InMemorySpanExporter(), TracerProvider()
    traces.add_span_processor(SimpleSpanProcessor(spans))
    instrument(bank.app, MeterProvider([reader]), traces)
    divisors = iter([0, 1])
    mail = bank.task(lambda: 1 / next(divisors), name="mail", backoff=timedelta(0))
    bank.route(commit=True)(lambda: mail.defer() or {})
    with traces.get_tracer("app").start_as_current_span("request") as request_span:
        bank.post()
    bank.work()
    _, failed, finished = spans.get_finished_spans()
    assert (failed.name, failed.status.is_ok, finished.status.is_ok) == ("task mail", False, True)
    origin = request_span.get_span_context()
    for span in (failed, finished):
        (link,) = span.links
        assert (link.context.trace_id, link.context.span_id) == (origin.trace_id, origin.span_id)
    (runs,) = (metric for metric in metrics_of(reader) if metric.name == "idempotency.task.runs")
    counts = {p.attributes["idempotency.outcome"]: p.value for p in runs.data.data_points}
    assert counts == {"failed": 1, "finished": 1}


@pytest.mark.databases(*THREE)
def test_each_case_that_a_process_sees_open_is_signalled_once(bank):
    def give_up():
        raise GiveUp("closed")

    tasks = [
        bank.task(give_up),
        bank.task(lambda: 1 / 0, name="spent", retries=0),
        bank.task(lambda: bank.pay() and 1 / 0, name="committed"),
    ]
    bank.route()(lambda: [task.defer() for task in tasks] and bank.pay() and abort(500))
    bank.route("/freed")(lambda: abort(500))
    bank.route("/done")(bank.pay)
    heard = []

    def listen(_app, case):
        heard.append((case.route, case.kind, bank.idem.case(case.id).kind))

    with case_opened.connected_to(listen, bank.app):
        bank.post(), bank.post(), bank.post("/freed", key="f"), bank.post("/done", key="d")
        bank.work()
    assert sorted(heard) == [
        ("POST /pay", *["outcome unknown"] * 2),
        ("task committed", *["outcome unknown"] * 2),
        ("task give_up", *["failed task"] * 2),
        ("task spent", *["failed task"] * 2),
    ]


@pytest.mark.databases("sqlite")
def test_the_gauges_count_every_apps_cases_and_each_database_once(bank, make_bank, tmp_path):
    reader = InMemoryMetricReader()
    provider = MeterProvider([reader])
    second, third = (
        make_bank(SQLALCHEMY_DATABASE_URI=f"sqlite:///{tmp_path}/second.db") for _ in range(2)
    )
    for each in (bank, second, third):
        each.route()(lambda each=each: each.pay() and ("", 500))
        instrument(each.app, provider)

    def open_cases():
        (scope,) = reader.get_metrics_data().resource_metrics[0].scope_metrics
        (gauge,) = (metric for metric in scope.metrics if metric.name == "idempotency.cases")
        return sum(point.value for point in gauge.data.data_points)

    second.post()
    assert open_cases() == 1
    bank.post()
    assert open_cases() == 2
