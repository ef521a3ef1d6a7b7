import pytest
from openapi_spec_validator import validate

from tests.example.marks import sqlite_only

pytestmark = sqlite_only


@pytest.fixture
def document(client):
    return client.get("/openapi.json").json


def test_the_served_document_is_valid(document):
    validate(document)
    tags = {"operator", "payouts", "outcomes", "wallet", "tanitar"}
    assert {tag["name"] for tag in document["tags"]} == tags


def test_errors_are_documented_as_they_are_sent(client, document):
    error = client.post("/operator/players")
    assert list(document["components"]["responses"]["DEFAULT_ERROR"]["content"]) == [error.mimetype]
    assert error.json.keys() <= document["components"]["schemas"]["Error"]["properties"].keys()


def test_the_header_is_documented_where_it_is_required_and_nowhere_else(document):
    for path, item in document["paths"].items():
        for method in item.keys() - {"parameters"}:
            required = [p["name"] for p in item[method].get("parameters", []) if p["required"]]
            needs_header = method in ("post", "delete") and not path.startswith("/wallet/")
            assert required == ["Idempotency-Key"] * needs_header, (method, path)


@pytest.mark.parametrize(
    ("path", "code"),
    [
        ("/operator/players", "IDEMPOTENCY_KEY_REUSED"),
        ("/wallet/debit", "IDEMPOTENCY_CONFLICT"),
        ("/v1/awards", "ACCESS_REPLAYED"),
    ],
)
def test_each_contract_documents_its_own_errors(document, path, code):
    assert code in str(document["paths"][path]["post"]["responses"])
