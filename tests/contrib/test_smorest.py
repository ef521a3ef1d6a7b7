import marshmallow as ma
import pytest
from flask import Flask
from flask.views import MethodView
from flask_smorest import Api, Blueprint
from flask_sqlalchemy import SQLAlchemy
from openapi_spec_validator import validate

from flask_idem import Idempotency, exempt, idempotent, policies


class PaymentSchema(ma.Schema):
    amount = ma.fields.Integer()


def build(version="3.1.0", api_first=True, inner_guard=lambda view: view):
    app = Flask(__name__)
    app.config.update(
        TESTING=True,
        SQLALCHEMY_DATABASE_URI="sqlite://",
        IDEMPOTENCY_POLICY="OPERATOR",
        API_TITLE="Bank",
        API_VERSION="1",
        OPENAPI_VERSION=version,
    )
    db = SQLAlchemy(app)
    api = Api(app) if api_first else None
    idem = Idempotency(db, scope=lambda: 1, app=app)
    api = api or Api(app)
    blp = Blueprint("bank", __name__)

    def add(path, guard):
        def view(payment):
            return payment | {"hidden": "private"}

        view = blp.arguments(PaymentSchema)(blp.response(201, PaymentSchema)(view))
        blp.route(path, methods=["POST"], endpoint=path)(guard(view))

    add("/hooked", lambda view: view)
    add("/exempt", exempt)
    add("/debit", idempotent(policy=policies.WALLET))
    add("/quiet", idempotent(document_as_optional=True))
    add("/form", idempotent(policy=policies.FORM))
    add("/stripe", idempotent(policy=policies.STRIPE))

    @blp.route("/orders/<int:order>")
    class Order(MethodView):
        @blp.response(200)
        def get(self, order):
            return {}

        @blp.response(200, PaymentSchema)
        @inner_guard
        def put(self, order):
            return {"hidden": "private"}

        @blp.response(204)
        def delete(self, order):
            pass

    api.register_blueprint(blp)
    idem.protect(app)
    with app.app_context():
        db.create_all()
    return app, api


def key_of(operation):
    return next((p for p in operation.get("parameters", []) if p["in"] == "header"), None)


@pytest.mark.parametrize("api_first", [True, False])
@pytest.mark.parametrize("version", ["2.0", "3.0.3", "3.1.0"])
def test_the_document_is_valid_and_shows_each_key(version, api_first):
    _, api = build(version, api_first)
    document = api.spec.to_dict()
    validate(document)
    assert document == api.spec.to_dict()
    paths = document["paths"]
    required = [key_of(paths[p]["post"])["required"] for p in ("/hooked", "/quiet", "/stripe")]
    assert required == [True, False, False]
    assert key_of(paths["/orders/{order}"]["delete"])["name"] == "Idempotency-Key"
    for plain in (paths["/exempt"]["post"], paths["/orders/{order}"]["get"]):
        assert "Idempoten" not in str(plain)
    assert key_of(paths["/debit"]["post"]) is key_of(paths["/form"]["post"]) is None
    assert "idempotency_key" in str(paths["/form"]["post"])
    assert "IDEMPOTENCY_KEY_REUSED" not in str(paths["/form"]["post"])
    assert "alreadyProcessed" in str(paths["/debit"]["post"]["responses"]["201"])
    assert "'required': ['operationId']" in str(paths["/debit"]["post"])


def test_format_errors_and_replay_header_match_the_wire():
    app, api = build()
    document = api.spec.to_dict()
    operation = document["paths"]["/hooked"]["post"]
    responses = operation["responses"]
    assert key_of(operation)["schema"]["pattern"] == "^(?:[A-Za-z0-9_-]{16,64})$"
    assert "Idempotent-Replayed" in responses["201"]["headers"]
    assert "Retry-After" in responses["409"]["headers"]
    assert set(responses["422"]["content"]) == {"application/json", "application/problem+json"}
    assert "IDEMPOTENCY" not in str(document["components"])

    def post(amount):
        return app.test_client().post(
            "/hooked", json={"amount": amount}, headers={"Idempotency-Key": "k" * 16}
        )

    assert post(5).json == post(5).json == {"amount": 5}
    reused = post(6)
    assert reused.json["code"] in responses["422"]["description"]
    schema = responses["422"]["content"][reused.content_type]["schema"]
    assert set(schema["required"]) == set(reused.json)
    assert app.test_client().post("/quiet", json={}).status_code == 400


def test_the_decorator_beneath_the_response_schema_is_documented_too():
    _, api = build(inner_guard=idempotent(required=False))
    operation = api.spec.to_dict()["paths"]["/orders/{order}"]["put"]
    assert key_of(operation)["required"] is False
    assert "Idempotent-Replayed" in operation["responses"]["200"]["headers"]


def test_reading_the_document_early_fixes_no_routes_terms():
    app, api = build()
    api.spec.to_dict()
    exempt("bank./hooked", app=app)
    assert key_of(api.spec.to_dict()["paths"]["/hooked"]["post"]) is None
    assert app.test_client().post("/hooked", json={}).status_code == 201
