"""A view's decorators cannot tell the gate that `protect()` places from the view."""

import copy
import functools
import inspect
import weakref

import pytest
from flask import current_app, request
from flask.views import MethodView

from tests.support.bank import is_replay

pytestmark = pytest.mark.databases("memory")

ADMIN = [("Role", "admin")]


def needs_admin(roles):
    """Build a decorator that, like many, lets in anyone if its function is not in the table."""

    def decorator(function):
        roles[function] = "admin"

        @functools.wraps(function)
        def check(*args):
            if roles.get(function) not in (None, request.headers.get("Role")):
                return "", 403
            return current_app.ensure_sync(function)(*args)

        return check

    return decorator


@pytest.mark.parametrize("table", [dict, weakref.WeakKeyDictionary])
@pytest.mark.parametrize("kind", ["function", "async", "method"])
def test_a_decorator_finds_its_function_in_a_table(bank, table, kind):
    async def pay_later():
        return bank.pay()

    class Pay(MethodView):
        @needs_admin(table())
        def post(self):
            return bank.pay()

    function = pay_later if kind == "async" else lambda: bank.pay()
    view = Pay.as_view("pay") if kind == "method" else needs_admin(table())(function)
    bank.app.post("/pay")(view)
    bank.idem.protect(bank.app)

    assert bank.post().status_code == 403
    assert [is_replay(bank.post(headers=ADMIN)) for _ in range(2)] == [False, True]
    assert bank.post().status_code == 403
    assert bank.amounts() == [5]


def test_a_class_decorator_finds_a_method_in_a_table(bank):
    class Pay(MethodView):
        def post(self):
            return bank.pay()

        def dispatch_request(self):
            is_closed = self.post.__func__ in closed and Pay.post in closed
            return ("", 403) if is_closed else super().dispatch_request()

    closed = {Pay.post}
    bank.app.add_url_rule("/pay", view_func=Pay.as_view("pay"))
    bank.idem.protect(bank.app)
    assert bank.post().status_code == 403
    closed.clear()
    assert [is_replay(bank.post()) for _ in range(2)] == [False, True]


def test_a_decorator_sees_the_same_function_as_before(bank):
    def describe(function):
        return [
            *(repr(function), function.__doc__, function.__module__, function.__code__),
            *(vars(function), dir(function), inspect.signature(function)),
            *(inspect.isfunction(function), inspect.getsource(function)),
            *(function in views, function in {*views}, copy.deepcopy(function) is function),
        ]

    def noting(function):
        @functools.wraps(function)
        def wrapper():
            function.calls += 1
            seen.append(describe(function) == before)
            return function.__call__()

        return wrapper

    def pay(amount=5):
        """Takes a payment."""
        return bank.pay(amount)

    seen, view, views = [], noting(pay), [pay]
    pay.calls = 0
    before = describe(pay)
    bank.app.post("/pay")(view)
    bank.idem.protect(bank.app)
    for calls, is_retry in [(0, False), (10, True)]:
        pay.calls = calls
        assert (is_replay(bank.post()), pay.calls) == (is_retry, calls + 1)
    assert (seen, inspect.unwrap(view) is pay) == ([True, True], True)
