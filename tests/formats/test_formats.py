"""Records that any released version stored must open in this one."""

import json
from pathlib import Path

import pytest
import sqlalchemy as sa

from flask_idem import IdempotencyError
from flask_idem.testing import run_tasks
from tests.formats.samples import (
    COMPLETED,
    ENCRYPTION_KEY,
    LOGIN,
    add_routes,
    add_routes_since_format_2,
    submit_form,
    summary,
)
from tests.support.bank import is_replay, problem

FIXTURES = sorted(Path(__file__).parent.glob("v*.json"))
FAR_FUTURE = 2**45
BINARY = "id", "record_id", "fingerprint", "payload"


@pytest.fixture(params=FIXTURES, ids=lambda path: path.stem)
def pinned(request):
    return json.loads(request.param.read_text())


@pytest.fixture
def bank(make_bank, pinned):
    bank = make_bank(IDEMPOTENCY_ENCRYPTION_KEYS=ENCRYPTION_KEY, SECRET_KEY="another")
    add_routes(bank), add_routes_since_format_2(bank)
    load(bank, pinned)
    return bank


def load(bank, pinned):
    with bank.engine.begin() as connection:
        for table in ("records", "tasks", "history"):
            for row in pinned.get(table, ()):
                values = {n: bytes.fromhex(v) if n in BINARY else v for n, v in row.items()}
                values.pop("number", None)  # PostgreSQL's sequence would not learn of it.
                if row.get("expires_at"):
                    values["expires_at"] = values["written_at"] = FAR_FUTURE
                connection.execute(
                    sa.insert(bank.db.metadata.tables[f"idempotency_{table}"]), values
                )


def test_every_kind_of_record_opens(bank, pinned):
    for key, replay in pinned["replays"].items():
        assert summary(bank.post(key=key, **COMPLETED[key])) == replay, key
    large = bank.post("/large", key="large")
    assert (large.status_code, large.location) == (410, "/files/1")
    assert problem(bank.post("/unknown", key="unknown"))[1] == "IDEMPOTENCY_OUTCOME_UNKNOWN"
    assert "unknown" in [case["key"] for case in bank.cases()]
    with bank.app.app_context():
        assert bank.idem.once("award", ("é", 7), dict) == ({"points": 10}, False)
    assert bank.runs == 0
    assert bank.post("/steps", key="steps", headers=[("Finish", "yes")]).json == {"runs": 2}


@pytest.mark.parametrize("pinned", FIXTURES[1:], ids=lambda path: path.stem, indirect=True)
def test_the_kinds_of_record_since_format_2_open(bank):
    login = bank.post("/login", json={"trace": 2}, **LOGIN)
    theme, session = login.headers.getlist("Set-Cookie")
    cookie = session.partition(";")[0].removeprefix("session=")
    serializer = bank.app.session_interface.get_signing_serializer(bank.app)
    assert (theme, serializer.loads(cookie)) == ("theme=dark", {"user": (7, "é")})
    assert is_replay(submit_form(bank))
    assert bank.post("/moved", key="moved").location == "/pay"
    assert bank.post("/bound", key="bound", json={}).status_code == 422
    assert bank.post(caller="eve").status_code == 410
    (case,) = (case for case in bank.cases() if case["route"] == "POST /committed")
    assert (case["caller"], case["commits"]) == (["ann"], [{"payment": ["1"]}])
    with bank.app.app_context():
        assert bank.idem.once("prize", 1, dict, payload={"a": "é", "b": 1.5}) == (7, False)
        with pytest.raises(IdempotencyError):
            bank.idem.once("prize", 1, dict, payload={})
    assert bank.runs == 0
    assert run_tasks(bank.app) == 2
    for key, amount in [("finished", 5), ("half done", 6)]:
        retry = bank.post("/task", key=key, json={"amount": amount}, headers=[("Finish", "yes")])
        assert retry.json == [amount]
    assert bank.amounts() == [-7]


@pytest.mark.databases("sqlite")
def test_derived_keys_stay_the_same(bank, pinned):
    bank.sql("DELETE FROM idempotency_records")
    assert bank.post(key="json", **COMPLETED["json"]).data.hex() == pinned["replays"]["json"][2]


@pytest.mark.databases("sqlite")
def test_a_newer_format_is_a_retryable_503_whatever_its_fingerprint(bank):
    bank.sql("UPDATE idempotency_records SET payload = x'07', fingerprint = x'00'")
    answer = bank.post(key="json", **COMPLETED["json"])
    assert (answer.status_code, answer.json["retryable"], bank.runs) == (503, True, 0)


@pytest.mark.databases("sqlite")
def test_an_old_case_can_be_resolved_and_old_records_rekeyed(bank, pinned):
    (case,) = (case for case in bank.cases() if case["key"] == "unknown")
    assert bank.cli("resolve", case["id"], "--status", "202").exit_code == 0
    assert bank.cli("rekey").exit_code == 0
    assert bank.post("/unknown", key="unknown").status_code == 202
    assert summary(bank.post(key="json", **COMPLETED["json"])) == pinned["replays"]["json"]
    assert bank.post(key="json", json={"another": "request"}).status_code == 422
