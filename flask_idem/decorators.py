"""``@idempotent`` and ``@exempt``."""

import inspect
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, TypeVar, Unpack, overload

from .attempts import current_attempt
from .errors import UsageError
from .hooks import current_flask, current_request
from .lifecycle import Lifecycle
from .options import Options, check_options
from .routes import GUARDED_METHODS
from .runtime import runtime_of
from .views import DECORATED, EXEMPT, Decoration, View

T = TypeVar("T")


@overload
def idempotent(view: View, /) -> View: ...
@overload
def idempotent(**options: Unpack[Options]) -> Callable[[View], View]: ...
def idempotent(view: View | None = None, /, **options: Unpack[Options]) -> Any:
    """Make a view safe to retry. Authentication and rate limits go above this decorator."""
    check_options(options)
    if view is None:
        return partial(idempotent, **options)
    if not callable(view) or inspect.isclass(view):
        raise UsageError(
            "@idempotent takes a function, and options by keyword. In a class-based view, put it"
            " on a method or in `decorators`."
        )

    decoration = Decoration(options, view)
    is_async = inspect.iscoroutinefunction(view)

    def guarded(*args: Any, **kwargs: Any) -> Any:
        app = current_flask()
        request = current_request()
        run = partial(app.ensure_sync(view) if is_async else view, *args, **kwargs)
        if (outer := current_attempt.get()) and outer.request is request:
            outer.absorb(options)  # One guarded view has called another.
            return run()
        route = runtime_of(app).routes.of_decorator(app, request, decoration)
        lifecycle = Lifecycle(app, request, route)
        if request.method in GUARDED_METHODS:
            return lifecycle.guard(run)
        return lifecycle.run_without_key(run)

    async def guarded_async(*args: Any, **kwargs: Any) -> Any:
        # Decorators above may await us. The database work goes back to the request's own thread.
        from asgiref.sync import sync_to_async

        return await sync_to_async(guarded)(*args, **kwargs)

    wrapper = wraps(view)(guarded_async if is_async else guarded)
    setattr(wrapper, DECORATED, decoration)
    return wrapper


def exempt(target: T) -> T:
    """Keep a view, a view class or a blueprint out of ``protect()``."""
    setattr(target, EXEMPT, True)
    return target
