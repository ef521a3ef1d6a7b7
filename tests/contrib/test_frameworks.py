"""Each framework's app is built with and without the guard, and the two must answer alike."""

import json
from contextlib import contextmanager
from types import SimpleNamespace

import apiflask
import flask_admin
import flask_openapi3
import flask_restful
import flask_restful.fields
import flask_restful.reqparse
import flask_restx
import flask_security
import flask_smorest
import marshmallow as ma
import pydantic
import pytest
import sqlalchemy as sa
from flask import Flask, abort, request
from flask.views import MethodView
from flask_admin.contrib.sqla import ModelView
from flask_httpauth import HTTPTokenAuth
from flask_sqlalchemy import SQLAlchemy

from flask_idem import Idempotency, exempt, idempotent
from tests.support.bank import KEY, is_replay, problem

HIDDEN = "for our eyes only"


class Shop:
    """With `guard` at a number, `@idempotent` goes that far down the view's decorators."""

    def __init__(self, guard):
        self.guard = guard
        self.tokens = {"secret": "ann"}
        self.document = None

    def start(self, app, scope=None):
        self.app = app
        app.config.update(SQLALCHEMY_DATABASE_URI="sqlite://", SECRET_KEY="test", TESTING=True)
        self.db = db = SQLAlchemy(app)

        class Order(db.Model):
            id = db.Column(db.Integer, primary_key=True)
            amount = db.Column(db.Integer)

        self.Order = Order
        self.auth = HTTPTokenAuth()
        self.auth.verify_token(self.tokens.get)
        if self.guard is not None:
            scope = scope or (lambda: self.tokens.get(request.authorization.token, "stranger"))
            self.idem = Idempotency(db, scope=scope, app=app)
        if self.guard == "protect":
            self.idem.protect(app)
        return app

    def stack(self, *decorators):
        """From the outermost in."""
        decorators = list(decorators)
        if isinstance(self.guard, int):
            decorators.insert(self.guard, idempotent)
        return decorators

    def decorate(self, *decorators):
        def decorate(view):
            for decorator in reversed(self.stack(*decorators)):
                view = decorator(view)
            return view

        return decorate

    def order(self, amount):
        if amount > 100:
            abort(404, "No such amount")
        order = self.Order(amount=amount)
        self.db.session.add(order)
        self.db.session.commit()
        return {"id": order.id, "amount": amount, "hidden": HIDDEN}

    def post(self, amount=5, key=KEY):
        headers = {"Authorization": "Bearer secret"} | ({"Idempotency-Key": key} if key else {})
        return self.app.test_client().post("/orders", json={"amount": amount}, headers=headers)

    def get(self, path):
        return self.app.test_client().get(path, headers={"Authorization": "Bearer secret"})

    def count(self):
        with self.app.app_context():
            return self.db.session.scalar(sa.select(sa.func.count(self.Order.id)))

    def guards(self):
        listed = self.app.test_cli_runner().invoke(args=["idem", "routes", "--json"])
        assert listed.exit_code == 0, listed.output
        return {row["rule"]: row["guard"] for row in json.loads(listed.stdout)}


@contextmanager
def opened(build, guard):
    shop = Shop(guard)
    build(shop)
    with shop.app.app_context():
        shop.db.create_all()
        engine = shop.db.engine
    yield shop
    engine.dispose()


class OrderSchema(ma.Schema):
    id = ma.fields.Integer(dump_only=True)
    amount = ma.fields.Integer(required=True)


class OrderBody(pydantic.BaseModel):
    amount: int


def fields_of(framework):
    return {"id": framework.fields.Integer, "amount": framework.fields.Integer}


def apiflask_function(shop):
    app = shop.start(apiflask.APIFlask(__name__))
    shop.document = "/openapi.json"
    auth = apiflask.HTTPTokenAuth()
    auth.verify_token(shop.tokens.get)

    @app.post("/orders")
    @shop.decorate(app.auth_required(auth), app.input(OrderSchema), app.output(OrderSchema, 201))
    def create(json_data):
        return shop.order(json_data["amount"])


def apiflask_async_class(shop):
    app = shop.start(apiflask.APIFlask(__name__))
    shop.document = "/openapi.json"

    @app.route("/orders")
    class Orders(MethodView):
        @shop.decorate(
            shop.auth.login_required, app.input(OrderSchema), app.output(OrderSchema, 201)
        )
        async def post(self, json_data):
            return shop.order(json_data["amount"])


def smorest_blueprint(shop):
    app = shop.start(Flask(__name__))
    app.config.update(
        API_TITLE="Shop", API_VERSION="1", OPENAPI_VERSION="3.1.0", OPENAPI_URL_PREFIX="/"
    )
    blp = flask_smorest.Blueprint("shop", __name__)
    decorators = (
        shop.auth.login_required,
        blp.arguments(OrderSchema),
        blp.response(201, OrderSchema),
    )
    return flask_smorest.Api(app), blp, shop.decorate(*decorators)


def smorest_function(shop):
    api, blp, decorate = smorest_blueprint(shop)
    blp.post("/orders")(decorate(lambda body: shop.order(body["amount"])))
    api.register_blueprint(blp)


def smorest_class(shop):
    api, blp, decorate = smorest_blueprint(shop)

    @blp.route("/orders")
    class Orders(MethodView):
        post = decorate(lambda self, body: shop.order(body["amount"]))

    api.register_blueprint(blp)


def amount_by(framework):
    parser = framework.reqparse.RequestParser()
    return parser.add_argument("amount", type=int, location="json").parse_args()["amount"]


def restful(where):
    def build(shop):
        app = shop.start(Flask(__name__))
        app.config["RESTFUL_JSON"] = {"indent": 3}
        marshal = flask_restful.marshal_with(fields_of(flask_restful))
        listed = shop.stack(shop.auth.login_required)[::-1]

        class Orders(flask_restful.Resource):
            def post(self):
                return shop.order(amount_by(flask_restful)), 201, {"Location": "/orders/1"}

            if where == "method":
                post = shop.decorate(shop.auth.login_required, marshal)(post)
            elif where == "method_decorators":
                method_decorators = shop.stack(shop.auth.login_required, marshal)[::-1]
            elif where == "by_method":
                method_decorators = {"post": [marshal, *listed]}
            else:
                post = marshal(post)

        api = flask_restful.Api(app, decorators=listed if where == "api" else [])
        api.add_resource(Orders, "/orders")

    build.__name__ = f"restful_{where}"
    return build


def restx(where):
    def build(shop):
        app = shop.start(Flask(__name__))
        app.config["RESTX_JSON"] = {"indent": 3}
        shop.document = "/swagger.json"
        listed = shop.stack(shop.auth.login_required)[::-1]
        api = flask_restx.Api(app, decorators=listed if where == "api" else [], validate=True)
        model = api.model("Order", fields_of(flask_restx))
        expect, marshal = api.expect(model), api.marshal_with(model, code=201)

        @api.route("/orders")
        class Orders(flask_restx.Resource):
            method_decorators = listed if where == "method_decorators" else []

            def post(self):
                return shop.order(api.payload["amount"]), 201

            if where == "method":
                post = shop.decorate(shop.auth.login_required, expect, marshal)(post)
            else:
                post = expect(marshal(post))

    build.__name__ = f"restx_{where}"
    return build


def openapi3_function(shop):
    app = shop.start(flask_openapi3.OpenAPI(__name__))
    shop.document = "/openapi/openapi.json"

    @app.post("/orders", responses={201: OrderBody})
    @shop.decorate(shop.auth.login_required)
    def create(body: OrderBody):
        return OrderBody(**shop.order(body.amount)).model_dump(), 201


def openapi3_class(shop):
    app = shop.start(flask_openapi3.OpenAPI(__name__))
    shop.document = "/openapi/openapi.json"
    views = flask_openapi3.APIView()

    @views.route("/orders")
    class Orders:
        @shop.decorate(shop.auth.login_required, views.doc(summary="Order"))
        def post(self, body: OrderBody):
            return OrderBody(**shop.order(body.amount)).model_dump(), 201

    app.register_api_view(views)


#: With how many decorators each has, around which `@idempotent` can go.
APIS = {
    apiflask_function: 3,
    apiflask_async_class: 3,
    smorest_function: 3,
    smorest_class: 3,
    restful("method"): 2,
    restful("method_decorators"): 2,
    restful("by_method"): 1,
    restful("api"): 1,
    restx("method"): 3,
    restx("method_decorators"): 1,
    restx("api"): 1,
    openapi3_function: 1,
    openapi3_class: 2,
}


def seen(response):
    left_out = ("Idempotent-Replayed", "Date", "Set-Cookie")
    headers = sorted(header for header in response.headers if header[0] not in left_out)
    return response.status, headers, response.text


@pytest.mark.parametrize(
    ("build", "guard"),
    [(build, guard) for build, count in APIS.items() for guard in ("protect", *range(count + 1))],
)
def test_an_api_answers_as_it_does_unprotected(build, guard, caplog):
    with opened(build, None) as plain, opened(build, guard) as shop:
        for refused in ("five", 101):
            assert seen(shop.post(refused)) == seen(plain.post(refused))
        expected, first, retry = plain.post(), shop.post(), shop.post()
        assert seen(expected) == seen(first) == seen(retry)
        assert (first.status_code, is_replay(retry), shop.count()) == (201, True, 1)
        assert HIDDEN not in retry.text

        for error, status, code in [
            (shop.post(6), 422, "IDEMPOTENCY_KEY_REUSED"),
            (shop.post(key=None), 400, "IDEMPOTENCY_KEY_REQUIRED"),
        ]:
            assert (problem(error), error.json["retryable"]) == ((status, code), False)
            assert error.mimetype == "application/problem+json"

        assert shop.guards()["/orders"] == ("hooks" if guard == "protect" else "decorator")
        if shop.document:
            ours, theirs = shop.get(shop.document), plain.get(shop.document)
            assert ours.json == theirs.json
            assert "post" in ours.json["paths"]["/orders"]

        if guard != 0:
            shop.tokens.clear()
            plain.tokens.clear()
            assert seen(shop.post()) == seen(plain.post())
            assert shop.post().status_code == 401
    assert not [record for record in caplog.records if record.name.startswith("flask_idem")]


def test_options_and_exempt_in_a_list_of_method_decorators():
    def build(shop):
        api = flask_restful.Api(shop.start(Flask(__name__)))

        class Optional(flask_restful.Resource):
            method_decorators = (idempotent(required=False),)

            def post(self):
                return shop.order(5)

        class Open(Optional):
            method_decorators = (exempt,)

        api.add_resource(Optional, "/orders")
        api.add_resource(Open, "/open")

    with opened(build, "protect") as shop:
        assert shop.guards() == {"/orders": "decorator", "/open": "exempt"}
        assert shop.post(key=None).status_code == 200
        assert shop.app.test_client().post("/open").status_code == 200
        assert [is_replay(shop.post()) for _ in range(2)] == [False, True]


def admin(shop):
    app = shop.start(Flask(__name__), scope=lambda: "ann")

    class Orders(ModelView):
        def is_accessible(self):
            return bool(shop.tokens)

    class Tools(flask_admin.BaseView):
        @shop.decorate(flask_admin.expose("/", methods=["GET", "POST"]))
        def index(self):
            return {"id": shop.order(5)["id"]}

        is_accessible = Orders.is_accessible

    site = flask_admin.Admin(app)
    site.add_view(Orders(shop.Order, shop.db))
    site.add_view(Tools(endpoint="tools"))


def submit(shop, path, key=KEY, **form):
    """From a browser that has lost every earlier answer."""
    client = shop.app.test_client()
    answer = client.post(path, data=form, headers={"Idempotency-Key": key})
    with client.session_transaction() as session:
        return SimpleNamespace(seen=(seen(answer), dict(session)), is_replay=is_replay(answer))


def test_flask_admins_model_views():
    with opened(admin, None) as plain, opened(admin, "protect") as shop:
        for path, form, rows in [
            ("new/", {"amount": 5}, 1),
            ("edit/?id=1", {"amount": 6}, 1),
            ("delete/", {"id": 1}, 0),
        ]:
            expected, first, retry = (
                submit(each, f"/admin/order/{path}", path, **form) for each in (plain, shop, shop)
            )
            assert expected.seen == first.seen == retry.seen
            assert "successfully" in str(retry.seen[1]["_flashes"])
            assert (retry.is_replay, shop.count()) == (True, rows)
        assert set(shop.guards().values()) == {"hooks"}
        shop.tokens.clear()
        assert submit(shop, "/admin/order/delete/", "delete/", id=1).seen[0][0] == "403 FORBIDDEN"


def test_flask_admins_views_are_exempt_by_their_class():
    with opened(admin, "protect") as shop:
        exempt(type(shop.app.view_functions["order.create_view"].__self__))
        guards = shop.guards()
        assert (guards["/admin/order/new/"], guards["/admin/tools/"]) == ("exempt", "hooks")


@pytest.mark.parametrize("guard", ["protect", 0, 1])
def test_a_flask_admin_view_of_ones_own(guard):
    with opened(admin, guard) as shop:
        assert [submit(shop, "/admin/tools/").is_replay for _ in range(2)] == [False, True]
        assert shop.guards()["/admin/tools/"] == ("hooks" if guard == "protect" else "decorator")
        shop.tokens.clear()
        assert submit(shop, "/admin/tools/").seen[0][0] == "403 FORBIDDEN"


def security(shop):
    app = shop.start(
        Flask(__name__), scope=lambda: flask_security.current_user.get_id() or "anonymous"
    )
    app.config.update(
        SECURITY_PASSWORD_HASH="plaintext",
        SECURITY_PASSWORD_SALT="salt",
        SECURITY_REGISTERABLE=True,
        SECURITY_CHANGEABLE=True,
        SECURITY_TRACKABLE=True,
        SECURITY_SEND_REGISTER_EMAIL=False,
        SECURITY_SEND_PASSWORD_CHANGE_EMAIL=False,
        SECURITY_EMAIL_VALIDATOR_ARGS={"check_deliverability": False},
        WTF_CSRF_ENABLED=False,
    )
    db = shop.db

    grants = db.Table(
        "grants",
        db.Column("user_id", db.ForeignKey("user.id")),
        db.Column("role_id", db.ForeignKey("role.id")),
    )

    class Role(db.Model, flask_security.RoleMixin):
        id = db.Column(db.Integer, primary_key=True)
        name = db.Column(db.String)

    class User(db.Model, flask_security.UserMixin):
        id = db.Column(db.Integer, primary_key=True)
        email = db.Column(db.String, unique=True)
        password = db.Column(db.String)
        active = db.Column(db.Boolean)
        fs_uniquifier = db.Column(db.String)
        last_login_at = db.Column(db.DateTime)
        current_login_at = db.Column(db.DateTime)
        last_login_ip = db.Column(db.String)
        current_login_ip = db.Column(db.String)
        login_count = db.Column(db.Integer)
        roles = db.relationship(Role, secondary=grants)

    shop.User = User
    flask_security.Security(app, flask_security.SQLAlchemyUserDatastore(db, User, Role))
    app.post("/orders")(flask_security.auth_required()(lambda: shop.order(5)))


ANN = {"email": "ann@example.com", "password": "a long password"}


def send(client, path, key, **body):
    return client.post(path, json=body, headers={"Idempotency-Key": key})


def without_token(response):
    return response.status, response.json["response"] | {"csrf_token": None}


def test_flask_security_signs_up_and_logs_in_once_and_the_retry_is_logged_in():
    with opened(security, None) as plain, opened(security, "protect") as shop:
        for path, body, status in [
            ("/register", ANN | {"password_confirm": ANN["password"]}, 200),
            ("/login", ANN | {"password": "not her password"}, 400),
            ("/login", ANN, 200),
        ]:
            clients = [each.app.test_client() for each in (plain, shop, shop)]
            expected, first, retry = (send(client, path, path, **body) for client in clients)
            assert seen(first) == seen(retry) or status == 400
            assert without_token(expected) == without_token(first) == without_token(retry)
            assert (retry.status_code, is_replay(retry)) == (status, status == 200)
        with shop.app.app_context():
            assert [user.login_count for user in shop.User.query] == [2]

        browser = clients[-1]
        assert [is_replay(send(browser, "/orders", KEY)) for _ in range(2)] == [False, True]
        assert set(shop.guards().values()) == {"hooks"}
        with shop.app.app_context():
            shop.User.query.one().active = False
            shop.db.session.commit()
        assert send(browser, "/orders", KEY).status_code == 401


def test_flask_securitys_views_are_exempt_by_name_or_by_blueprint():
    with opened(security, "protect") as shop, opened(security, "protect") as other:
        exempt("security.login", app=shop.app)
        exempt(other.app.blueprints["security"])
        assert [shop.guards()[path] for path in ("/login", "/register")] == ["exempt", "hooks"]
        assert other.guards()["/register"] == "exempt"
        assert "code" not in shop.app.test_client().post("/login", json=ANN).json
