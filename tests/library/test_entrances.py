"""The decorator and the hook pair, on each kind of view."""

import asyncio
import enum
import functools
import uuid

import pytest
from flask import Blueprint, abort, request
from flask.views import MethodView

from flask_idem import Idempotency, UsageError, attempt, exempt, idempotent, policies
from tests.support.bank import EVERYWHERE, ignoring_result, is_replay, problem

pytestmark = pytest.mark.databases("memory")


def admins_only(view):
    @functools.wraps(view)
    def check(**arguments):
        return view(**arguments) if request.headers.get("Role") == "admin" else abort(403)

    return check


def plain(bank, guard):
    return guard(lambda: bank.pay())


def asynchronous(bank, guard):
    @guard
    async def pay():
        await asyncio.sleep(0)
        attempt.derived_key("works")
        return bank.pay()

    @functools.wraps(pay)
    async def awaiting():
        return await pay()

    return awaiting if guard is idempotent else pay


def on_method(bank, guard):
    class Pay(MethodView):
        post = guard(lambda self: bank.pay())

    return Pay.as_view("pay")


def on_class(bank, guard):
    class Pay(MethodView):
        decorators = (guard,)

        async def post(self):
            return bank.pay()

    return Pay.as_view("pay")


@pytest.mark.databases(*EVERYWHERE)
@pytest.mark.parametrize("kind", [plain, asynchronous, on_method, on_class])
@pytest.mark.parametrize("entrance", ["decorator", "hooks", "both"])
def test_each_kind_of_view_is_guarded_once(bank, kind, entrance):
    view = kind(bank, (lambda view: view) if entrance == "hooks" else idempotent)
    bank.app.add_url_rule("/pay", "pay", view, methods=["POST"])
    if entrance != "decorator":
        bank.idem.protect(bank.app)
    assert [is_replay(bank.post()) for _ in range(2)] == [False, True]
    assert bank.amounts() == [5]


@pytest.mark.parametrize("entrance", ["decorator", "hooks"])
def test_only_writes_are_guarded(bank, entrance):
    methods = ["GET", "HEAD", "OPTIONS", "POST", "PUT", "PATCH", "DELETE"]
    bank.app.add_url_rule("/pay", "pay", lambda: {}, methods=methods)
    if entrance == "hooks":
        bank.idem.protect(bank.app)
    else:
        bank.app.view_functions["pay"] = idempotent(bank.app.view_functions["pay"])
    assert [bank.post(method=m, key=None).status_code for m in methods] == [200] * 3 + [400] * 4
    assert bank.post("/nowhere", key=None).status_code == 404


def test_the_hook_runs_after_every_before_request_whatever_the_order(bank):
    outer, inner = Blueprint("outer", __name__), Blueprint("inner", __name__)
    bank.idem.protect(bank.app)
    inner.post("/pay")(lambda: bank.pay())
    revoked = []
    inner.before_request(lambda: abort(401) if revoked else None)
    outer.register_blueprint(inner)
    bank.app.register_blueprint(outer)
    assert bank.post().status_code == 201
    revoked.append(True)
    assert bank.post().status_code == 401


def test_options_pass_from_the_app_to_its_blueprints_to_the_decorator(bank):
    api = Blueprint("api", __name__)
    api.post("/hook", endpoint="hook")(lambda: bank.pay())
    api.post("/own", endpoint="own")(idempotent(scope=lambda: None)(lambda: {}))
    api.post("/inherits", endpoint="inherits")(idempotent(lambda: {}))
    bank.app.register_blueprint(api)
    bank.idem.protect(api, policy=policies.TANITAR)
    bank.idem.protect(bank.app, policy=policies.OPERATOR, scope=lambda: "everyone")
    for path in ("/hook", "/inherits"):
        assert problem(bank.post(path, key=None, caller=None))[1] == "ACCESS_IDEMPOTENCY_REQUIRED"
    assert bank.post("/own").status_code == 401


def test_one_blueprint_keeps_each_apps_options_apart(make_bank):
    api = Blueprint("api", __name__)
    api.post("/pay")(lambda: {})
    banks = [make_bank(), make_bank()]
    for bank, required in zip(banks, (True, False), strict=True):
        bank.app.register_blueprint(bank.idem.protect(api, required=required))
    assert [bank.post(key=None).status_code for bank in banks] == [400, 200]


def test_exempt_views_classes_methods_and_blueprints(bank):
    @exempt
    class Whole(MethodView):
        def post(self):
            return {}

    class Part(MethodView):
        post = exempt(lambda self: {})

        def put(self):
            return {}

    hooks = exempt(Blueprint("hooks", __name__))
    hooks.post("/blueprint")(lambda: {})
    bank.app.register_blueprint(hooks)
    bank.app.post("/view")(admins_only(exempt(lambda: {})))
    bank.app.add_url_rule("/class", view_func=Whole.as_view("whole"))
    bank.app.add_url_rule("/method", view_func=Part.as_view("part"))
    bank.idem.protect(bank.app)
    for path in ("/view", "/class", "/method", "/blueprint"):
        assert bank.post(path, key=None, headers=[("Role", "admin")]).status_code == 200
    assert bank.post("/method", key=None, method="PUT").status_code == 400


def test_the_hook_will_not_replay_past_a_views_own_permission(bank):
    bank.app.post("/above", endpoint="above")(admins_only(lambda: bank.pay()))
    bank.app.post("/pay", endpoint="pay")(admins_only(idempotent(lambda: bank.pay())))
    bank.idem.protect(bank.app)
    with pytest.raises(UsageError, match=r"admins_only.*Put @idempotent beneath it"):
        bank.post("/above")
    assert bank.post(headers=[("Role", "admin")]).status_code == 201
    assert bank.post().status_code == 403


def test_skipping_a_views_decorators_can_be_allowed(bank):
    bank.app.post("/pay")(admins_only(lambda: bank.pay()))
    bank.idem.protect(bank.app, skip_decorators=True)
    bank.post(headers=[("Role", "admin")])
    assert is_replay(bank.post())


def test_under_the_hook_leaving_out_an_optional_key_does_not_skip_scope(bank):
    bank.app.post("/pay")(lambda: bank.pay())
    bank.idem.protect(bank.app, required=False)
    assert bank.post(key=None, caller=None).status_code == 401


def test_a_guarded_view_may_call_another_whose_secrets_still_count(bank):
    inner = idempotent(secrets=["apiKey"])(lambda: bank.pay() and {"apiKey": "secret"})
    bank.route()(lambda: inner())
    assert [bank.post().json["apiKey"] for _ in range(2)] == ["secret", None]


def test_a_methods_options_win_over_its_classs(bank):
    class Pay(MethodView):
        decorators = (idempotent,)
        post = idempotent(atomic=False)(lambda self: abort(500))

    bank.app.add_url_rule("/pay", view_func=Pay.as_view("pay"))
    assert [bank.post().status_code for _ in range(2)] == [500, 409]


def test_an_inner_guards_options_are_never_ignored(bank):
    inner = idempotent(atomic=False)(lambda: {})
    bank.route()(lambda: inner())
    with pytest.raises(UsageError, match="inner @idempotent sets atomic"):
        bank.post()


def test_a_permission_without_wraps_is_not_skipped_either(bank):
    def pay():
        return {}

    def check():
        return pay()

    check.__name__ = "pay"
    bank.app.post("/pay")(check)
    bank.idem.protect(bank.app)
    with pytest.raises(UsageError, match="would skip"):
        bank.post()


@idempotent
def decorated_last():
    return {}


def test_the_decorator_above_the_route_is_refused(bank):
    bank.app.post("/pay")(decorated_last.__wrapped__)
    with pytest.raises(UsageError, match="beneath the route decorator"):
        bank.post()


def test_a_second_extension_brings_its_own_scope(bank):
    bank.app.post("/pay")(lambda: {})
    Idempotency(bank.db, scope=lambda: None).protect(bank.app)
    assert bank.post().status_code == 401


def test_a_decorator_without_wraps_hides_nothing(bank):
    guarded = idempotent(lambda: bank.pay())
    bank.app.post("/pay")(lambda: guarded())
    bank.app.before_request(ignoring_result(lambda: request.form))
    assert [is_replay(bank.post()) for _ in range(2)] == [False, True]
    with pytest.raises(UsageError, match=r"functools\.wraps"):
        bank.post(data={"amount": 5})


class Kind(enum.StrEnum):
    USER = "user"


def test_what_scope_may_return(bank):
    scopes = []
    bank.route(scope=scopes.pop)(bank.pay)

    def id_for(scope):
        scopes.append(scope)
        return bank.post().json.get("id")

    one = uuid.uuid4()
    for equal in [(7, "7"), (one, str(one)), ((Kind.USER, 7), ("user", "7"))]:
        assert id_for(equal[0]) == id_for(equal[1])
    assert len({id_for(scope) for scope in [("a", "bc"), ("ab", "c"), "abc", "1:a2:bc", 0]}) == 5
    assert {id_for(scope) for scope in [None, "", (), ("tenant", None)]} == {None}
    with pytest.raises(UsageError, match="stable id"):
        id_for(object())
