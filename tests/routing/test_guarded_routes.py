"""`@idempotent` and `protect()`, on each kind of view."""

import asyncio
import enum
import functools
import uuid
from types import SimpleNamespace

import pytest
from flask import Blueprint, Flask, abort, current_app, request
from flask.views import MethodView, View

from flask_idem import Idempotency, UsageError, attempt, exempt, idempotent, policies
from tests.support.bank import SERVERS, ignoring_result, is_replay, problem

pytestmark = pytest.mark.databases("memory")

ADMIN = [("Role", "admin")]


def admins_only(view):
    @functools.wraps(view)
    def check(*args, **kwargs):
        if request.headers.get("Role") != "admin":
            abort(403)
        return current_app.ensure_sync(view)(*args, **kwargs)

    return check


def plain(bank, guard):
    return admins_only(guard(lambda: bank.pay()))


def asynchronous(bank, guard):
    @admins_only
    @guard
    async def pay():
        await asyncio.sleep(0)
        attempt.derived_key("works")
        return bank.pay()

    return pay


def beneath_an_async_decorator(bank, guard):
    @guard
    async def pay():
        return bank.pay()

    @functools.wraps(pay)
    async def awaiting():
        return await asyncio.wait_for(pay(), 30)

    return admins_only(awaiting)


def bound(bank, guard):
    return admins_only(guard(bank.pay))


def bound_and_decorated(bank, guard):
    class Till:
        pay = admins_only(guard(lambda self: bank.pay()))

    return Till().pay


def with_arguments(bank, guard):
    return functools.partial(admins_only(guard(lambda amount: bank.pay(amount))), 5)


def on_method(bank, guard):
    class Pay(MethodView):
        post = admins_only(guard(lambda self: bank.pay()))

    return Pay.as_view("pay")


def on_class(bank, guard):
    class Pay(MethodView):
        decorators = (guard, admins_only)

        async def post(self):
            return bank.pay()

    return Pay.as_view("pay")


def on_dispatch_request(bank, guard):
    class Pay(View):
        init_every_request = False
        decorators = (admins_only,)
        dispatch_request = guard(lambda self: bank.pay())

    return Pay.as_view("pay")


def with_no_method_of_its_own(bank, guard):
    class Pay(MethodView):
        decorators = (admins_only,)
        dispatch_request = guard(lambda self: bank.pay())

    return Pay.as_view("pay")


def on_static_method(bank, guard):
    class Pay(MethodView):
        decorators = (admins_only,)
        post = staticmethod(guard(lambda: bank.pay()))

    return Pay.as_view("pay")


def on_class_method(bank, guard):
    class Pay(MethodView):
        decorators = (admins_only,)
        post = classmethod(guard(lambda cls: bank.pay(cls.amount)))
        amount = 5

    return Pay.as_view("pay")


def inherited(bank, guard):
    class Base(MethodView):
        post = guard(lambda self: bank.pay())

    class Pay(Base):
        dispatch_request = admins_only(Base.dispatch_request)

    return Pay.as_view("pay")


def extending_its_parent(bank, guard):
    class Base(MethodView):
        post = guard(lambda self: bank.pay())

    class Pay(Base):
        @admins_only
        @guard
        def post(self):
            return super().post()

    return Pay.as_view("pay")


def class_hidden_by_a_decorator(bank, guard):
    view = on_method(bank, guard)
    return (lambda view: lambda *args, **kwargs: view(*args, **kwargs))(view)


KINDS = [
    *(plain, asynchronous, beneath_an_async_decorator, bound, bound_and_decorated, with_arguments),
    *(on_method, on_class, on_dispatch_request, with_no_method_of_its_own, on_static_method),
    *(on_class_method, inherited, extending_its_parent, class_hidden_by_a_decorator),
]


def check_guarded_beneath_its_decorators(bank, kind, entrance):
    view = kind(bank, (lambda view: view) if entrance == "protect" else idempotent)
    bank.app.add_url_rule("/pay", "pay", view, methods=["POST"])
    if entrance != "decorator":
        bank.idem.protect(bank.app)
    first, retry = (bank.post(headers=ADMIN) for _ in range(2))
    assert (first.status_code, is_replay(first), is_replay(retry)) == (201, False, True)
    assert bank.post().status_code == 403
    assert bank.post(headers=ADMIN, key=None).status_code == 400
    assert bank.amounts() == [5]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("entrance", ["decorator", "protect", "both"])
def test_each_kind_of_view_is_guarded_once_beneath_its_decorators(bank, kind, entrance):
    check_guarded_beneath_its_decorators(bank, kind, entrance)


@pytest.mark.databases("sqlite", *SERVERS)
def test_an_async_view_takes_its_attempt_to_another_thread(bank):
    check_guarded_beneath_its_decorators(bank, asynchronous, "protect")


def test_a_gate_on_an_inherited_method_hides_no_mixins(bank):
    class Base(MethodView):
        def post(self):
            return "base"

    class Plain(Base):
        pass

    class Mixin(Base):
        def post(self):
            return "mixin"

    class Both(Plain, Mixin):
        pass

    bank.app.add_url_rule("/plain", view_func=Plain.as_view("plain"))
    bank.app.add_url_rule("/both", view_func=Both.as_view("both"))
    bank.idem.protect(bank.app)
    assert [bank.post(f"/{name}", key=name).text for name in ("plain", "both")] == ["base", "mixin"]


@pytest.mark.parametrize("kind", [plain, beneath_an_async_decorator, on_class, on_static_method])
def test_a_shared_view_is_guarded_only_where_it_is_protected(make_bank, kind):
    banks = [make_bank() for _ in range(3)]
    current = SimpleNamespace()
    view = kind(SimpleNamespace(pay=lambda: current.bank.pay()), lambda view: view)
    for bank in banks:
        bank.app.add_url_rule("/pay", "pay", view, methods=["POST"])
        bank.app.add_url_rule("/open", "open", view, methods=["POST"])
        exempt("open", app=bank.app)
    for bank in banks[::2]:
        bank.idem.protect(bank.app)
    for current.bank in banks:
        for path in ("/pay", "/pay", "/open", "/open"):
            assert current.bank.post(path, headers=ADMIN).status_code == 201
    assert [len(bank.amounts()) for bank in banks] == [3, 4, 3]


def test_a_guarded_function_can_be_called_outside_a_request(bank):
    with bank.app.app_context():
        assert idempotent(bank.pay)(7) == ({"id": 1}, 201)


@pytest.mark.parametrize("entrance", ["decorator", "protect"])
def test_only_writes_are_guarded(bank, entrance):
    methods = ["GET", "HEAD", "OPTIONS", "POST", "PUT", "PATCH", "DELETE"]
    bank.app.add_url_rule("/pay", "pay", lambda: {}, methods=methods)
    if entrance == "protect":
        bank.idem.protect(bank.app)
    else:
        bank.app.view_functions["pay"] = idempotent(bank.app.view_functions["pay"])
    assert [bank.post(method=m, key=None).status_code for m in methods] == [200] * 3 + [400] * 4
    assert bank.post("/nowhere", key=None).status_code == 404


def test_the_gate_comes_after_every_before_request_whatever_the_order(bank):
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
        assert bank.post(path, key=None, headers=ADMIN).status_code == 200
    assert bank.post("/method", key=None, method="PUT").status_code == 400


def test_one_instances_method_can_be_exempt(bank):
    class Till:
        def pay(self):
            return {}

    bank.app.post("/open", endpoint="open")(exempt(Till().pay))
    bank.app.post("/pay")(Till().pay)
    bank.idem.protect(bank.app)
    assert [bank.post(path, key=None).status_code for path in ("/open", "/pay")] == [200, 400]


def test_a_name_is_exempt_in_every_app_that_a_factory_makes(make_bank, caplog):
    exempt("from_a_factory")
    for bank in (make_bank(), make_bank()):
        bank.idem.protect(bank.app)
        bank.app.post("/pay", endpoint="from_a_factory")(lambda: {})
        assert bank.post(key=None).status_code == 200
    assert not caplog.messages


def test_a_name_that_unguards_another_apps_view_is_reported(make_bank, caplog):
    meant, other = make_bank(), make_bank()
    for bank, view in ((meant, lambda: {}), (other, other.pay)):
        bank.app.post("/pay", endpoint="in_two_apps")(view)
        bank.idem.protect(bank.app)
    exempt("in_two_apps")
    other.post()
    other.post()
    [message] = caplog.messages
    assert "Bank.pay" in message
    assert "Pass app=" in message


def test_a_name_can_be_exempt_in_one_app(make_bank):
    banks = [make_bank(), make_bank()]
    exempt("pay", app=banks[0].app)
    for bank in banks:
        bank.app.post("/pay")(bank.pay)
        bank.idem.protect(bank.app)
    assert [bank.post(key=None).status_code for bank in banks] == [201, 400]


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


@idempotent
def decorated_last():
    return {}


def test_the_decorator_above_the_route_stops_the_app_from_starting(bank):
    api = Blueprint("api", __name__)
    api.post("/pay")(decorated_last.__wrapped__)
    with pytest.raises(UsageError, match=r"beneath the route decorator of api\.decorated_last"):
        bank.app.register_blueprint(api)


def test_the_decorator_above_the_route_fails_requests_if_it_is_found_too_late(bank, monkeypatch):
    view = decorated_last
    monkeypatch.delitem(globals(), "decorated_last")
    bank.app.post("/pay")(view.__wrapped__)
    monkeypatch.undo()
    with pytest.raises(UsageError, match="beneath the route decorator"):
        bank.post()


@pytest.mark.parametrize("protect_first", [True, False])
def test_options_at_odds_stop_the_app_from_starting(bank, protect_first):
    steps = [
        lambda: bank.route(on_refusal="undo")(dict),
        lambda: bank.idem.protect(bank.app, atomic=False),
    ]
    steps.pop(protect_first)()
    with pytest.raises(UsageError, match="on_refusal can only be 'keep'"):
        steps.pop()()


@pytest.mark.parametrize(
    ("slip", "fix"),
    [
        (lambda: idempotent(MethodView), "on a method or in `decorators`"),
        (lambda: idempotent("ann"), "options by keyword"),
        (lambda: exempt(["a", "b"]), "one view"),
        (lambda: exempt(None), "one view"),
        (lambda: exempt(lambda: {}, app=Flask(__name__)), "Only a name takes app="),
        (lambda: exempt("pay", app=Blueprint("api", __name__)), "is a Flask app"),
    ],
)
def test_a_slip_names_its_fix(slip, fix):
    with pytest.raises(UsageError, match=fix):
        slip()


def test_listing_the_routes_early_does_not_leave_them_unprotected(bank):
    bank.app.post("/pay")(lambda: bank.pay())
    assert "unprotected" in bank.cli("routes").stdout
    bank.idem.protect(bank.app)
    assert [is_replay(bank.post()) for _ in range(2)] == [False, True]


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
