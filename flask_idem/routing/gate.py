"""Finds or opens the request's exchange when a view is called, and passes its gate."""

from collections.abc import Callable
from typing import Any, NoReturn

from flask import Flask, Request, has_request_context
from flask.globals import current_app, request

from .delivery import DELIVERY, Delivery
from .exchange import EXCHANGE, Exchange, TurnedBack
from .marks import Decoration, View
from .routes import Route, routes_of

#: This flag in ``vars(request)`` is true while our hooks are there to catch ``TurnedBack``.
IS_DISPATCHING = "idempotency_is_dispatching"
#: The gate's answer is kept in ``vars(request)``, so that no decorator can replace it.
TURNED_BACK = "idempotency_turned_back"

current_flask: Callable[[], Flask] = current_app._get_current_object  # type: ignore[attr-defined]
current_request: Callable[[], Request] = request._get_current_object  # type: ignore[attr-defined]


def open_exchange(app: Flask, request: Request, route: Route) -> Exchange:
    """Create and begin the request's exchange, and give it to the delivery that will end it."""
    delivery: Delivery | None = request.environ.get(DELIVERY)
    is_served = delivery is not None and delivery.awaits(request)
    exchange = vars(request)[EXCHANGE] = Exchange(app, request, route, is_served=is_served)
    if delivery and is_served:
        delivery.exchange = exchange
    exchange.begin()
    return exchange


def _pass(exchange: Exchange) -> None:
    """Pass the gate, or raise ``TurnedBack`` with the response to send instead of the view's."""
    try:
        exchange.pass_gate()
    except BaseException as error:
        turn_back(error)


def turn_back(error: BaseException) -> NoReturn:
    """Send our answer to ``error`` in place of the view's, whatever its decorators do."""
    state = vars(current_request())
    response = (
        error.response if isinstance(error, TurnedBack) else state[EXCHANGE].answer_exception(error)
    )
    state[TURNED_BACK] = response
    raise TurnedBack(response) from None


def enter_placed_gate(gate: View, call: Callable[[], Any]) -> Any:
    """Call the view, through the gate if ``protect()`` has placed it for this request's route."""
    exchange = vars(current_request()).get(EXCHANGE) if has_request_context() else None
    if exchange and exchange.route.gate is gate and not exchange.attempt.has_started:
        _pass(exchange)
    return call()


def enter_decorated_gate(decoration: Decoration, call: Callable[[], Any]) -> Any:
    """Call a view that has ``@idempotent``, through the gate unless the request has passed one."""
    if not has_request_context():
        return call()  # A command or a job shares the function.
    app, request = current_flask(), current_request()
    exchange: Exchange | None = vars(request).get(EXCHANGE)
    if exchange and exchange.attempt.has_started:
        if decoration not in exchange.route.decorations:
            exchange.merge_inner_options(decoration.options)  # One view has called another.
        return call()
    if exchange is None:
        exchange = open_exchange(
            app, request, routes_of(app).of_decoration(app, request, decoration)
        )
    elif decoration not in exchange.route.decorations:
        exchange.follow(routes_of(app).of_decoration(app, request, decoration))
    if vars(request).get(IS_DISPATCHING):
        _pass(exchange)
        return call()
    # Called from a hook or a test, with none of our code further out to catch the gate's answer.
    try:
        exchange.pass_gate()
        return call()
    except BaseException as error:
        return exchange.answer_exception(error)
