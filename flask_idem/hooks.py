"""The hook pair: it acts after the last ``before_request`` and before any ``after_request``.

Flask cannot register a hook in those places, so we wrap the two methods on either side of them.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from flask import Blueprint, Flask, Request
from flask.blueprints import BlueprintSetupState
from flask.globals import current_app, request

from .lifecycle import Lifecycle
from .options import Route
from .reporting import Reporter
from .routes import GUARDED_METHODS, PROTECTED, REGISTERED, Protection
from .runtime import runtime_of
from .wire.body import Body

current_flask: Callable[[], Flask] = current_app._get_current_object  # type: ignore[attr-defined]
current_request: Callable[[], Request] = request._get_current_object  # type: ignore[attr-defined]


def protect(target: Flask | Blueprint, protection: Protection) -> None:
    setattr(target, PROTECTED, protection)
    if isinstance(target, Flask):
        install_hooks(target)
    elif _join_app not in target.deferred_functions:
        # Not record(), which refuses a blueprint that an earlier app has registered.
        target.deferred_functions.append(_join_app)


def _join_app(state: BlueprintSetupState) -> None:
    assert isinstance(state.app, Flask)
    install_hooks(state.app)
    state.app.extensions[REGISTERED][state.blueprint] = getattr(state.blueprint, PROTECTED)


def install_hooks(app: Flask) -> None:
    if REGISTERED not in app.extensions:
        app.extensions[REGISTERED] = {}
        vars(app).update(
            preprocess_request=_on_guarded_routes(app, app.preprocess_request, _keep_body),
            dispatch_request=_on_guarded_routes(app, app.dispatch_request, _dispatch),
        )


def _on_guarded_routes(
    app: Flask,
    method: Callable[..., Any],
    around: Callable[[Flask, Request, Route, Callable[[], Any]], Any],
) -> Callable[..., Any]:
    def wrapper(*args: Any) -> Any:
        request = current_request()
        if request.method not in GUARDED_METHODS or request.url_rule is None:
            return method(*args)
        route = runtime_of(app).routes.find(app, request.url_rule.endpoint, request.method)
        if route is None:
            return method(*args)
        try:
            return around(app, request, route, partial(method, *args))
        except Exception as error:
            # Authentication often reads the database, and so meets an outage before we do.
            if (reporter := Reporter(app, request, route)).calls_for_retry(error):
                reporter.fail(error)
            raise

    return wrapper


def _keep_body(app: Flask, request: Request, route: Route, proceed: Callable[[], Any]) -> Any:
    if route.reads_key:
        # Before the app's own hooks, since reading request.form would use the body up.
        Body.of(request, route.policy, runtime_of(app).settings.max_json_bytes)
    return proceed()


def _dispatch(app: Flask, request: Request, route: Route, view: Callable[[], Any]) -> Any:
    return view() if route.decorations else Lifecycle(app, request, route).guard(view)
