"""A view's own decorators under `protect()`: finding the way beneath them, and what they may do."""

import functools
import inspect
import json

import pytest
import sqlalchemy as sa
from flask import Response, abort, after_this_request, g, request
from flask.views import MethodView
from werkzeug.local import LocalProxy

from flask_idem import UsageError, exempt, idempotent
from tests.support.bank import Gate, is_replay, problem

pytestmark = pytest.mark.databases("memory")

REVOKED = [("Revoked", "yes")]


def authenticate():
    if "Revoked" in request.headers:
        abort(401)
    g.user = "ann"


def checked(view, *args, **kwargs):
    authenticate()
    return view(*args, **kwargs)


def closure(view):
    @functools.wraps(view)
    def wrapper(*args, **kwargs):
        return checked(view, *args, **kwargs)

    return wrapper


def made_of_another(view):
    @functools.wraps(view)
    @closure
    def wrapper():
        return view()

    return wrapper


def without_wraps(view):
    return lambda *args, **kwargs: checked(view, *args, **kwargs)


def twice_without_wraps(view):
    return without_wraps(without_wraps(view))


def with_a_borrowed_name(view):
    def wrapper():
        return checked(view)

    wrapper.__name__ = view.__name__
    return wrapper


def with_a_helper_and_a_proxy(view):
    user = LocalProxy(lambda: g.user)

    def check():
        authenticate()

    def wrapper(*args, **kwargs):
        check()
        return user and view(*args, **kwargs)

    return wrapper


class CallableObject:
    def __init__(self, view):
        functools.update_wrapper(self, view)
        self.view = view

    def __call__(self):
        return checked(self.view)


class CallingWrapped(CallableObject):
    def __call__(self):
        return checked(self.__wrapped__)


class ObjectWithoutWraps:
    def __init__(self, view):
        self.view = view

    def __call__(self, *args, **kwargs):
        return checked(self.view, *args, **kwargs)


def positional_partial(view):
    return functools.update_wrapper(functools.partial(checked, view), view)


def keyword_partial(view):
    return functools.update_wrapper(functools.partial(checked, view=view), view)


def around_a_partial(view):
    return functools.wraps(view)(closure(functools.partial(view)))


def add_view(bank, decorator, path="/pay"):
    def pay():
        return bank.pay()

    bank.app.post(path, endpoint=path)(decorator(pay))


@pytest.mark.parametrize(
    "decorator",
    [
        *(closure, made_of_another, without_wraps, twice_without_wraps, with_a_borrowed_name),
        *(with_a_helper_and_a_proxy, CallableObject, CallingWrapped, ObjectWithoutWraps),
        *(positional_partial, keyword_partial, around_a_partial),
    ],
)
@pytest.mark.parametrize("outer", [None, closure])
def test_a_decorator_runs_on_replays_and_scope_reads_what_it_sets(bank, decorator, outer, caplog):
    add_view(bank, lambda view: outer(decorator(view)) if outer else decorator(view))
    bank.app.post("/again", endpoint="again")(bank.app.view_functions["/pay"])
    bank.idem.protect(bank.app, scope=lambda: g.user)
    for path in ("/pay", "/again"):
        assert [is_replay(bank.post(path, key=path)) for _ in range(2)] == [False, True]
        assert bank.post(path, key=path, headers=REVOKED).status_code == 401
    assert (bank.amounts(), caplog.messages) == ([5, 5], [])


def test_a_views_helper_is_not_taken_for_the_view(bank):
    def describe(payment):
        return {"id": payment.id}

    @bank.app.post("/pay")
    def pay(*args, **kwargs):
        payment = bank.add()
        bank.session.commit()
        return describe(payment)

    bank.idem.protect(bank.app)
    assert bank.post().json == bank.post().json == {"id": 1}


def test_a_factorys_view_may_hold_functions_that_it_was_given(bank):
    def add_routes(app, describe):
        from json import dumps

        @app.post("/pay")
        def pay():
            return describe(dumps(bank.pay()))

        return app

    bank.idem.protect(add_routes(bank.app, lambda text: text.upper()))
    assert [is_replay(bank.post()) for _ in range(2)] == [False, True]
    assert bank.amounts() == [5]


def test_a_decorator_that_registers_its_own_wrapper_is_not_skipped(bank):
    def checked_route(view):
        @bank.app.post("/pay")
        def check():
            return checked(view)

        return view

    checked_route(bank.pay)
    bank.idem.protect(bank.app)
    with pytest.raises(UsageError, match="checked_route"):
        bank.post()


def test_a_wrapper_whose_source_is_gone_is_not_skipped(bank):
    names = {"checked": checked}
    exec(inspect.getsource(with_its_own_signature), names)
    add_view(bank, names["with_its_own_signature"])
    bank.idem.protect(bank.app)
    with pytest.raises(UsageError, match="with_its_own_signature"):
        bank.post()


def in_a_list(view):
    views = [view]

    @functools.wraps(view)
    def wrapper():
        return checked(views[0])

    return wrapper


def holding_two(view, check=authenticate):
    return lambda *args, **kwargs: check() or view(*args, **kwargs)


class KeepingAList:
    def __init__(self, view):
        functools.update_wrapper(self, view)
        self.views = [view]

    def __call__(self):
        return checked(self.views[0])


def with_its_own_signature(view):
    def check():
        return checked(view)

    return check


def wrapped_once_more(view):
    def check():
        return checked(view)

    result = closure(view=check)
    return result  # noqa: RET504


def as_a_default(view):
    def check(view=view):
        return checked(view)

    return check


def as_a_lambda(view):
    return (lambda: checked(view)) if view else None


class ObjectWithItsOwnSignature(ObjectWithoutWraps):
    def __call__(self):
        return checked(self.view)


@pytest.mark.parametrize(
    "obstacle",
    [
        *(in_a_list, holding_two, KeepingAList),
        *(with_its_own_signature, as_a_lambda, ObjectWithItsOwnSignature),
        *(wrapped_once_more, as_a_default),
    ],
)
class TestADecoratorThatCannotBeFollowed:
    def test_is_named_once_at_start_up_and_in_the_list_of_routes(self, bank, obstacle, caplog):
        bank.idem.protect(bank.app, required=False)
        add_view(bank, lambda view: closure(obstacle(view)))
        [message] = caplog.messages
        assert f"beneath {__name__}.{obstacle.__name__}, which decorates /pay" in message
        listed = bank.cli("routes")
        assert (listed.exit_code, "misconfigured" in listed.output) == (1, True)
        assert message in listed.output
        bank.post(key=None)
        assert caplog.messages == [message]

    def test_refuses_only_keyed_requests(self, bank, obstacle):
        add_view(bank, obstacle)
        bank.idem.protect(bank.app, required=False)
        with pytest.raises(UsageError, match="skip_decorators=True"):
            bank.post()
        assert bank.post(key=None, caller=None).status_code == 201
        assert bank.amounts() == [5]

    def test_has_the_cures_that_it_names(self, bank, obstacle, caplog):
        add_view(bank, lambda view: obstacle(idempotent(view)))
        add_view(bank, lambda view: obstacle(exempt(view)), "/open")
        bank.idem.protect(bank.app)
        assert [is_replay(bank.post()) for _ in range(2)] == [False, True]
        assert bank.post(headers=REVOKED).status_code == 401
        assert bank.post("/open", key=None).status_code == 201
        assert not caplog.messages

    def test_can_be_skipped(self, bank, obstacle, caplog):
        add_view(bank, obstacle)
        bank.idem.protect(bank.app, skip_decorators=True)
        assert bank.post().status_code == 201
        assert is_replay(bank.post(headers=REVOKED))
        assert json.loads(bank.cli("routes", "--json").stdout)[0]["mode"] == "skip_decorators=True"
        assert not caplog.messages


def test_a_method_that_cannot_be_replaced_is_not_guarded_from_outside_its_class(bank):
    class Pay(MethodView):
        decorators = (closure,)
        post = functools.partialmethod(lambda self, amount: bank.pay(amount), 5)

    bank.app.add_url_rule("/pay", view_func=Pay.as_view("pay"))
    bank.idem.protect(bank.app)
    with pytest.raises(UsageError, match="partialmethod"):
        bank.post()


def before(action):
    def decorator(view):
        @functools.wraps(view)
        def wrapper():
            action()
            return view()

        return wrapper

    return decorator


FEES = {
    "unflushed": lambda bank: bank.add(1),
    "flushed": lambda bank: bank.add(1) and bank.session.flush(),
    "committed": lambda bank: bank.pay(1),
    "by a statement": lambda bank: bank.session.execute(sa.insert(bank.Payment).values(amount=1)),
    "on another connection": lambda bank: bank.sql("INSERT INTO payment (amount) VALUES (1)"),
}


@pytest.mark.parametrize("fee", FEES)
@pytest.mark.parametrize("has_commit_hook", [False, True])
def test_a_decorators_write_is_refused_before_it_is_made(make_bank, fee, has_commit_hook):
    bank = make_bank(PROPAGATE_EXCEPTIONS=False)
    add_view(bank, before(lambda: FEES[fee](bank)))
    bank.idem.protect(bank.app, required=False)
    bank.app.errorhandler(UsageError)(lambda error: (str(error), 500))
    if has_commit_hook:
        bank.app.after_request(lambda r: (bank.session.is_active and bank.session.commit()) or r)
    refused = bank.post()
    assert "@idempotent" in refused.text
    assert "repeat_decorators=True" in refused.text
    assert (bank.amounts(), bank.count("reservations")) == ([], 0)
    assert bank.post(key=None).status_code == 201
    assert bank.amounts() == [1, 5]


@pytest.mark.parametrize("fee", FEES)
def test_the_refusal_names_the_decorator_and_the_table(bank, fee):
    def charged(view):
        return functools.wraps(view)(lambda: [FEES[fee](bank), view()][1])

    def idle(view):
        return functools.wraps(view)(lambda: view())

    bank.app.post("/pay")(idle(charged(idle(lambda: bank.pay()))))
    bank.idem.protect(bank.app)
    # Nothing shows which of them has made a change that it has not sent.
    names = r"\S+idle or \S+charged" if fee == "unflushed" else r"\S+charged"
    with pytest.raises(UsageError, match=rf"writes to payment, from inside {names}\. "):
        bank.post()


def test_a_decorator_that_swallows_the_refusal_of_its_write_is_still_stopped(bank):
    def try_to_charge():
        try:
            bank.pay(1)
        except Exception:
            bank.session.rollback()

    add_view(bank, before(try_to_charge))
    bank.idem.protect(bank.app)
    with pytest.raises(UsageError, match="repeat_decorators"):
        bank.post()
    assert bank.amounts() == []


@pytest.mark.parametrize(
    ("cure", "amounts"), [("by hand", [1, 5]), ("repeat_decorators", [1, 5, 1, 1])]
)
def test_the_cures_for_a_decorators_write(bank, cure, amounts):
    fee = before(lambda: bank.pay(1))
    add_view(bank, (lambda view: idempotent(fee(view))) if cure == "by hand" else fee)
    bank.idem.protect(bank.app, repeat_decorators=cure != "by hand")
    assert [is_replay(bank.post()) for _ in range(3)] == [False, True, True]
    assert bank.amounts() == amounts


def test_a_decorator_may_read_and_flush_what_a_hook_has_changed(bank):
    bank.app.before_request(lambda: bank.add(1) and None)
    add_view(bank, before(lambda: bank.Payment.query.count()))
    bank.idem.protect(bank.app)
    assert [is_replay(bank.post()) for _ in range(2)] == [False, True]
    assert bank.amounts() == [1, 5]


def test_a_decorators_write_after_the_view_is_made_once(bank):
    def charging(view):
        @functools.wraps(view)
        def wrapper():
            try:
                return view()
            finally:
                bank.pay(1)

        return wrapper

    add_view(bank, charging)
    bank.idem.protect(bank.app)
    assert [is_replay(bank.post()) for _ in range(3)] == [False, True, True]
    assert bank.amounts() == [5, 1]


@pytest.mark.parametrize("handle", [lambda: ("Sorry", 500), lambda: abort(500)])
@pytest.mark.parametrize("guard", [idempotent, lambda view: view], ids=["decorator", "protect"])
def test_a_decorator_that_catches_everything_cannot_change_the_gates_answer(bank, guard, handle):
    def catching(view):
        @functools.wraps(view)
        def wrapper():
            try:
                return view()
            except BaseException:
                return handle()

        return wrapper

    add_view(bank, lambda view: catching(guard(view)))
    bank.idem.protect(bank.app)
    assert bank.post().json == bank.post().json == {"id": 1}
    assert problem(bank.post(json={})) == (422, "IDEMPOTENCY_KEY_REUSED")


@pytest.mark.databases("sqlite")
def test_a_decorator_does_not_get_to_handle_our_databases_failure(make_bank):
    bank = make_bank(SQLALCHEMY_ENGINE_OPTIONS={"connect_args": {"timeout": 0}})

    def catching(view):
        @functools.wraps(view)
        def wrapper():
            try:
                return view()
            except Exception:
                return "Sorry", 500

        return wrapper

    add_view(bank, catching)
    bank.idem.protect(bank.app)
    with bank.engine.connect() as rival:
        rival.exec_driver_sql("BEGIN EXCLUSIVE")
        assert problem(bank.post()) == (503, "IDEMPOTENCY_STORE_UNAVAILABLE")


def refusing_once_paid(bank, status):
    return before(lambda: abort(Response(status=status)) if bank.Payment.query.count() else None)


@pytest.mark.parametrize("status", [402, 409, 410, 412, 422])
@pytest.mark.parametrize("check", ["decorator", "above @idempotent", "before_request"])
def test_a_retry_that_is_refused_for_its_own_success_is_answered_as_at_the_gate(
    bank, status, check
):
    refusing = refusing_once_paid(bank, status)
    if check == "before_request":
        bank.app.before_request(refusing(lambda: None))
        add_view(bank, closure)
    else:
        add_view(bank, refusing if check == "decorator" else lambda v: refusing(idempotent(v)))
    bank.idem.protect(bank.app)
    first, retry = bank.post(), bank.post()
    assert (retry.status_code, retry.json, is_replay(retry)) == (201, first.json, True)
    assert problem(bank.post(json={})) == (422, "IDEMPOTENCY_KEY_REUSED")
    for other in ({"key": "new"}, {"key": None}, {"caller": "bob"}, {"caller": None}):
        refused = bank.post(**other)
        assert (refused.status_code, refused.mimetype) == (status, "text/html")
    assert bank.amounts() == [5]


@pytest.mark.parametrize("method", ["POST", "PUT", "PATCH", "DELETE"])
def test_a_404_gives_way_to_the_stored_answer_only_for_a_delete(bank, method):
    def view():
        bank.pay()
        return {"members": "only"}, 201, {"Location": "/private", "Set-Cookie": "team=1"}

    bank.app.route("/pay", methods=[method])(refusing_once_paid(bank, 404)(view))
    bank.idem.protect(bank.app)
    first, retry = bank.post(method=method), bank.post(method=method)
    if method == "DELETE":
        assert (retry.status_code, retry.json, is_replay(retry)) == (201, first.json, True)
    else:
        assert problem(retry) == (410, "IDEMPOTENCY_RESPONSE_NOT_STORED")
        assert (retry.json["firstStatus"], "members" in retry.text) == (201, False)
        assert not {"Location", "Set-Cookie"} & set(retry.headers.keys())
    assert bank.post(method=method, key="new").status_code == 404
    assert bank.amounts() == [5]


def test_a_400_for_a_retry_of_a_success_says_that_it_ran(bank):
    add_view(bank, refusing_once_paid(bank, 400))
    bank.idem.protect(bank.app)
    first, retry, other = bank.post(), bank.post(), bank.post(key="another-key-0123")
    assert problem(retry) == (410, "IDEMPOTENCY_RESPONSE_NOT_STORED")
    assert (first.status_code, retry.json["firstStatus"], other.status_code) == (201, 201, 400)


@pytest.mark.parametrize("status", [401, 403, 429, 503])
def test_any_other_refusal_stands(bank, status):
    add_view(bank, refusing_once_paid(bank, status))
    bank.idem.protect(bank.app)
    assert [bank.post().status_code for _ in range(2)] == [201, status]


def test_a_refusal_stands_if_scope_needs_a_decorator_further_in(bank):
    add_view(bank, lambda view: refusing_once_paid(bank, 404)(closure(view)))
    bank.idem.protect(bank.app, scope=lambda: g.user)
    assert [bank.post().status_code for _ in range(2)] == [201, 404]


@pytest.mark.databases("sqlite")
def test_a_retry_that_is_refused_while_the_first_attempt_runs_is_told_to_wait(bank):
    gate = Gate()
    view = lambda: (bank.pay(), gate.wait())[0]  # noqa: E731
    bank.app.post("/pay")(refusing_once_paid(bank, 402)(view))
    bank.idem.protect(bank.app)
    with gate.holding(bank.post):
        assert problem(bank.post()) == (409, "IDEMPOTENCY_KEY_IN_PROGRESS")


def test_what_a_decorator_adds_after_the_request_is_fresh_on_a_replay(bank):
    counts = iter("987")

    def count():
        after_this_request(lambda r: r.headers.set("Remaining", next(counts)) or r)

    add_view(bank, before(count))
    bank.idem.protect(bank.app)
    assert [bank.post().headers.getlist("Remaining") for _ in range(2)] == [["9"], ["8"]]
