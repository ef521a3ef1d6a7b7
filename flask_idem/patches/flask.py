"""Installs our hooks in an app's handling of a request.

Flask has no hook that is sure to run first, or last, or around the view, so we wrap its methods.
"""

from collections.abc import Awaitable, Callable, Iterable
from functools import partial, wraps
from typing import Any

from flask import Blueprint, Flask, has_request_context
from flask.blueprints import BlueprintSetupState

from ..commits.sessions import CLOSE_SESSION, context_notes
from ..commits.threads import current_thread
from ..lifecycle.context import current, find_attempt, standing_in_for
from ..routing.delivery import Delivery
from ..routing.exchange import EXCHANGE
from ..routing.gate import IS_DISPATCHING, TURNED_BACK, current_request, open_exchange
from ..routing.routes import (
    GUARDED_METHODS,
    PROTECTED,
    REGISTERED,
    ROUTES,
    Protection,
    routes_of,
    write_routes,
)
from ..routing.stand_in import StandIn

Method = Callable[..., Any]
#: A new route's endpoint, with each of its write methods.
Added = list[tuple[str, str]]


def protect(target: Flask | Blueprint, protection: Protection) -> None:
    """Mark an app or a blueprint as protected, and see that its app gets our hooks."""
    setattr(target, PROTECTED, protection)
    if isinstance(target, Flask):
        install_hooks(target)
        check_routes(target)
    elif _register_on_app not in target.deferred_functions:
        # Not record(), which refuses a blueprint that an earlier app has registered.
        target.deferred_functions.append(_register_on_app)


def _register_on_app(state: BlueprintSetupState) -> None:
    assert isinstance(state.app, Flask)
    install_hooks(state.app)
    state.app.extensions[REGISTERED][state.blueprint] = getattr(state.blueprint, PROTECTED)


def check_routes(app: Flask, added: Added | None = None) -> None:
    """Check the ``added`` routes, or all, so that a mistake shows at start-up."""
    if ROUTES in app.extensions:
        everything = ((rule.endpoint, method) for rule, method in write_routes(app))
        for endpoint, method in everything if added is None else added:
            routes_of(app).check_at_start_up(app, endpoint, method)


def after_each_route(app: Flask, function: Callable[[Added], None]) -> None:
    """Call ``function`` for each route that is added from now on."""
    add_url_rule = app.add_url_rule

    @wraps(add_url_rule)
    def add_and_tell(rule: str, endpoint: str | None = None, *args: Any, **options: Any) -> None:
        add_url_rule(rule, endpoint, *args, **options)
        view = options.get("view_func") or next(iter(args), None)
        endpoint = endpoint or view.__name__  # type: ignore[union-attr]
        # Not from the URL map, which would sort all its rules again each time.
        methods = options.get("methods") or getattr(view, "methods", None) or ()
        function([(endpoint, m) for m in GUARDED_METHODS.intersection(map(str.upper, methods))])

    vars(app)["add_url_rule"] = add_and_tell


def install_hooks(app: Flask) -> None:
    """Wrap the app's methods that handle a request, unless that has been done."""
    if REGISTERED not in app.extensions:
        app.extensions[REGISTERED] = {}
        vars(app).update(
            wsgi_app=_wrap_wsgi_app(app.wsgi_app),
            preprocess_request=_wrap_preprocess_request(app, app.preprocess_request),
            dispatch_request=_wrap_dispatch_request(app.dispatch_request),
            handle_exception=_wrap_handle_exception(app.handle_exception),
            do_teardown_request=_wrap_teardown(app.do_teardown_request),
            async_to_sync=_wrap_async_to_sync(app.async_to_sync),
        )


def close_sessions_after_teardown(app: Flask) -> None:
    """Close a session that is ours to close, after all of the app's teardown functions."""
    do_teardown_appcontext = app.do_teardown_appcontext

    def tear_down(*arguments: Any) -> None:
        try:
            do_teardown_appcontext(*arguments)
        finally:
            if close := context_notes().pop(CLOSE_SESSION, None):
                close()

    vars(app)["do_teardown_appcontext"] = tear_down


# Every request of the app comes through these, so they do little until it proves to be guarded.


def _wrap_wsgi_app(wsgi_app: Method) -> Method:
    def deliver(environ: dict[str, Any], start_response: Method) -> Iterable[bytes]:
        if has_request_context() and current.get() is None and (carried := find_attempt()):
            # A thread with a copied request context makes a request, which would hide that context.
            current.set(carried)
            try:
                return deliver(environ, start_response)
            finally:
                current.set(None)
        if environ.get("REQUEST_METHOD") not in GUARDED_METHODS:
            return wsgi_app(environ, start_response)  # type: ignore[no-any-return]
        return Delivery().run(wsgi_app, environ, start_response)

    return StandIn(wsgi_app, deliver)  # It may be a middleware, which the app goes on to set up.


def _wrap_preprocess_request(app: Flask, preprocess_request: Method) -> Method:
    def begin(*context: Any) -> Any:
        request = current_request()
        if request.method not in GUARDED_METHODS or request.url_rule is None:
            return preprocess_request(*context)
        route = routes_of(app).find(app, request.url_rule.endpoint, request.method)
        if route is None:
            return preprocess_request(*context)
        exchange = vars(request).get(EXCHANGE) or open_exchange(app, request, route)
        try:
            return preprocess_request(*context)
        except BaseException as error:
            # Authentication reads the body or the database, so it may be the first to fail.
            return exchange.answer_exception(error)

    return begin


def _wrap_dispatch_request(dispatch_request: Method) -> Method:
    def dispatch(*context: Any) -> Any:
        state = vars(current_request())
        state[IS_DISPATCHING] = True
        try:
            if EXCHANGE in state:
                state[EXCHANGE].before_decorators()
            result = dispatch_request(*context)
        except BaseException as error:
            # A hidden decorator opens its exchange only when the request gets to it.
            if EXCHANGE not in state:
                raise
            if TURNED_BACK not in state or not isinstance(error, Exception):
                return state[EXCHANGE].answer_exception(error)
            result = None
        finally:
            state[IS_DISPATCHING] = False
        if EXCHANGE in state:
            state[EXCHANGE].attempt.leave_view()
            return state.get(TURNED_BACK, result)
        return result

    return dispatch


def _wrap_handle_exception(handle_exception: Method) -> Method:
    def fail(*arguments: Any) -> Any:
        if exchange := vars(current_request()).get(EXCHANGE):
            exchange.fail()
        return handle_exception(*arguments)

    return fail


def _wrap_teardown(do_teardown_request: Method) -> Method:
    def tear_down(*arguments: Any) -> Any:
        exchange = vars(current_request()).get(EXCHANGE) if current.get() else None
        # A copy of the request's context is torn down too, on a thread that is not the attempt's.
        if exchange is None or not exchange.attempt.is_on_own_thread():
            return do_teardown_request(*arguments)
        exchange.attempt.leave_view()  # With ``stream_with_context``, we are inside its stream.
        if exchange.is_served:
            return do_teardown_request(*arguments)  # Its delivery will end it.
        status = None  # This is a read, or a request that the app has dispatched itself.
        try:
            do_teardown_request(*arguments)
            status = None if any(isinstance(each, BaseException) for each in arguments) else 200
        finally:
            exchange.after_teardown(status)
        return None

    return tear_down


def _wrap_async_to_sync(async_to_sync: Method) -> Method:
    def follow(function: Method) -> Method:
        return wraps(function)(partial(_run_async, async_to_sync, function))

    return follow


def _run_async(
    async_to_sync: Callable[[Any], Callable[..., Any]],
    function: Callable[..., Awaitable[Any]],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Run an async view or hook, and count its event loop's thread as the request's own."""
    caller, attempt = current_thread(), find_attempt()

    async def on_event_loop() -> Any:
        with standing_in_for(caller, attempt):
            return await function(*args, **kwargs)

    try:
        return async_to_sync(on_event_loop)()
    finally:
        # A hidden @idempotent creates its attempt on the event loop's thread, which is now done.
        if (made := current.get()) and made is not attempt:
            made.authors.move_to_this_thread()
