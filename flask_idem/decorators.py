"""Defines the ``@idempotent`` and ``@exempt`` decorators."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, Unpack, overload

from flask import Flask

from .config.options import Options, check_options
from .errors import UsageError
from .operations.recovery import recovering
from .routing.gate import enter_decorated_gate
from .routing.marks import DECORATION, Decoration, View, exempt_endpoint, mark_exempt
from .routing.placement import gated

T = TypeVar("T")


@overload
def idempotent(view: View, /) -> View: ...
@overload
def idempotent(**options: Unpack[Options]) -> Callable[[View], View]: ...
def idempotent(view: View | None = None, /, **options: Unpack[Options]) -> Any:
    """Make a view safe to retry: it runs once for each key, and retries get the stored response.

    Use it bare or with options. Put it beneath the route decorator and beneath authentication,
    because decorators above it run on replays too::

        @app.post("/payments")
        @login_required
        @idempotent(commit=True)
        def pay(): ...

    :param view: The view function, or a method of a class-based view.
    :param scope: A function that returns the caller's id. The default is the extension's.
    :param policy: The ``Policy`` that says where the key comes from and what the errors look like.
        The default is ``IDEMPOTENCY_POLICY``.
    :param required: If false, a request with no key runs unprotected. The default is the policy's.
    :param retention: A ``timedelta`` for which the response is kept. The default is
        ``IDEMPOTENCY_KEY_RETENTION_DAYS`` or the policy's. It is raised to the policy's minimum.
    :param wait: A ``timedelta`` for which a duplicate waits while the first request runs. The
        default is the policy's.
    :param vary: The names of request headers that must be the same in a retry.
    :param ignore: The JSON or form fields that may differ in a retry, such as ``"meta.traceId"``. A
        path matches at any depth, unless it starts with ``$.``.
    :param secrets: The fields of the JSON response that are never stored, and so are ``null`` in a
        replay. Their paths are written as for ``ignore``.
    :param commit: If true, commit the session together with the response when the view succeeds,
        and otherwise roll it back.
    :param atomic: ``True`` holds the view's commits until the response is ready. ``False`` opens a
        recovery case before the view runs, for effects that must never be repeated. ``None`` leaves
        the view's commits as they are. The default is ``None``, or ``True`` with
        ``IDEMPOTENCY_ATOMIC``.
    :param on_refusal: What to do when a 4xx follows a commit. ``"keep"`` keeps the writes and frees
        the key. ``"undo"`` rolls them back and implies ``atomic=True``. By default the writes are
        kept and the 4xx is stored.
    :param recover: A function that a retry runs in place of the view if the outcome is unknown. It
        gets the ``RecoveryCase`` and only looks. It returns what the view would have, or ``None``
        to leave the case open.
    :param document_as_optional: If true, OpenAPI documents show a required key as optional.
    :param skip_decorators: For ``protect()``: check the key above the view's decorators, so that a
        replay skips them.
    :param repeat_decorators: For ``protect()``: allow the view's decorators to write to the
        database, which they then do on every retry.
    """
    if view is not None and not options:
        return _decorate(_NO_OPTIONS, view)
    decoration = Decoration(check_options(options))
    decorator = partial(_decorate, decoration)
    setattr(decorator, DECORATION, decoration)
    return decorator if view is None else decorator(view)


_NO_OPTIONS = Decoration({})
setattr(idempotent, DECORATION, _NO_OPTIONS)


def _decorate(decoration: Decoration, view: View) -> View:
    if not callable(view) or inspect.isclass(view):
        raise UsageError(
            "@idempotent takes a function, and options by keyword. In a class-based view, put it"
            " on a method or in `decorators`."
        )
    recover = decoration.options.get("recover")
    gate = gated(
        recovering(view, recover) if recover else view, partial(enter_decorated_gate, decoration)
    )
    setattr(gate, DECORATION, decoration)
    return gate


def exempt(target: T, *, app: Flask | None = None) -> T:
    """Keep a view out of ``protect()``. This works as a decorator or as a call.

    :param target: A view, a method, a view class, a blueprint or an endpoint's name. It is returned
        unchanged.
    :param app: The app in which an endpoint's name is exempt. Without it, the target is exempt in
        every app of the process.
    """
    if isinstance(target, str) and isinstance(app, Flask | None):
        exempt_endpoint(target, app)
    elif app is None and (callable(target) or hasattr(target, "__dict__")):
        mark_exempt(target)
    else:
        raise UsageError(
            "exempt() takes one view, view class, blueprint or endpoint name. Only a name takes"
            " app=, which is a Flask app."
        )
    return target


# Some frameworks apply a view's list of decorators only at request time. With this mark, we can
# recognise ``exempt`` in such a list before then.
mark_exempt(exempt)
