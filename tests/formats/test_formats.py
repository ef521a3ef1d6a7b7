"""Records that any released version stored must open in this one."""

import json
from pathlib import Path

import pytest
import sqlalchemy as sa

from tests.formats.samples import COMPLETED, ENCRYPTION_KEY, add_routes, summary
from tests.support.bank import problem

FIXTURES = sorted(Path(__file__).parent.glob("v*.json"))
FAR_FUTURE = 2**50


@pytest.fixture(params=FIXTURES, ids=lambda path: path.stem)
def pinned(request):
    return json.loads(request.param.read_text())


@pytest.fixture
def bank(make_bank, pinned):
    bank = make_bank(IDEMPOTENCY_ENCRYPTION_KEYS=ENCRYPTION_KEY)
    add_routes(bank)
    with bank.engine.begin() as connection:
        for row in pinned["records"]:
            values = row | {
                name: bytes.fromhex(row[name]) for name in ("id", "fingerprint", "payload")
            }
            values["expires_at"] = row["expires_at"] and FAR_FUTURE
            connection.execute(sa.insert(bank.db.metadata.tables["idempotency_records"]), values)
    return bank


def test_every_kind_of_record_opens(bank, pinned):
    for key, replay in pinned["replays"].items():
        assert summary(bank.post(key=key, **COMPLETED[key])) == replay, key
    large = bank.post("/large", key="large")
    assert (large.status_code, large.location) == (410, "/files/1")
    assert problem(bank.post("/unknown", key="unknown"))[1] == "IDEMPOTENCY_OUTCOME_UNKNOWN"
    assert json.loads(bank.cli("cases", "--json").stdout)[0]["key"] == "unknown"
    with bank.app.app_context():
        assert bank.idem.once("award", ("é", 7), dict) == ({"points": 10}, False)
    assert bank.runs == 0
    assert bank.post("/steps", key="steps", headers=[("Finish", "yes")]).json == {"runs": 2}


@pytest.mark.databases("sqlite")
def test_derived_keys_stay_the_same(bank, pinned):
    bank.sql("DELETE FROM idempotency_records")
    assert bank.post(key="json", **COMPLETED["json"]).data.hex() == pinned["replays"]["json"][2]


@pytest.mark.databases("sqlite")
def test_a_newer_format_is_a_retryable_503_whatever_its_fingerprint(bank):
    bank.sql("UPDATE idempotency_records SET payload = x'05', fingerprint = x'00'")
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
