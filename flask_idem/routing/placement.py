"""Following a view's decorators down to the view itself, and putting a gate there."""

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial, wraps
from types import CellType, FunctionType, MethodType
from typing import Any, NamedTuple

from flask import Flask
from flask.views import MethodView

from .marks import DECORATION, Decoration, View, is_exempt

#: On a gate that ``protect()`` has placed, and pointing to it, since ``wraps`` copies attributes.
_PLACED = "_idempotency_gate"
_TAKES_ANYTHING = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS

_placing = threading.Lock()


def gated(view: View, enter: Callable[[View, Callable[[], Any]], Any]) -> View:
    """``view`` behind a gate. ``enter`` gets the gate and a call of the view, and makes it."""

    def gate(*args: Any, **kwargs: Any) -> Any:
        return enter(wrapper, partial(view, *args, **kwargs))

    async def async_gate(*args: Any, **kwargs: Any) -> Any:
        result = gate(*args, **kwargs)
        return await result if inspect.isawaitable(result) else result

    wrapper = wraps(view)(async_gate if inspect.iscoroutinefunction(view) else gate)
    return wrapper


class Stack(NamedTuple):
    """A function and the decorators around it, from the outermost in."""

    decorators: list[Any]
    view: Any

    @classmethod
    def of(cls, view: Any) -> "Stack":
        decorators: list[Any] = []
        while not _is_placed(view):
            layer = _unbound(view)
            inner = _wrapped_by(layer)
            if inner is None or any(layer is seen for seen in decorators):
                break
            decorators.append(layer)
            view = inner
        return cls(decorators, view)


class Endpoint:
    """What answers one method of one endpoint: a function, or a class and one of its methods."""

    def __init__(self, app: Flask, name: str, method: str) -> None:
        self._name = name
        self._function = app.view_functions.get(name)
        self._class = getattr(self._function, "view_class", None)
        self._method = method.lower()
        dispatches_by_method = self._class is not None and issubclass(self._class, MethodView)
        self._attribute = self._method if dispatches_by_method else "dispatch_request"

    def _layers(self) -> list[Any]:
        """Everything that may bear one of our marks, from the outermost in."""
        names = dict.fromkeys(("dispatch_request", self._attribute))
        views = filter(None, [self._function, *(getattr(self._class, n, None) for n in names)])
        return [
            layer
            for view in views
            for stack in [Stack.of(view)]
            for layer in (view, *stack.decorators, stack.view)
        ]

    def is_exempt(self) -> bool:
        return any(map(is_exempt, [self._name, *self._layers()]))

    def decorations(self) -> list[Decoration]:
        # Some class-based views list decorators to be applied anew for each request.
        listed = getattr(self._class, "method_decorators", ())
        listed = listed.get(self._method, ()) if isinstance(listed, dict) else listed
        marks = (getattr(layer, DECORATION, None) for layer in (*self._layers(), *listed))
        return list(dict.fromkeys(mark for mark in marks if isinstance(mark, Decoration)))

    def decoration_above_the_route(self) -> Decoration | None:
        """In that case the view's name in its module is our wrapper, which Flask never saw."""
        view = self._function
        if not isinstance(view, FunctionType):
            return None
        named = getattr(inspect.getmodule(view), view.__name__, None)
        is_same = hasattr(named, DECORATION) and inspect.unwrap(named) is inspect.unwrap(view)  # type: ignore[arg-type]
        return getattr(named, DECORATION) if is_same else None

    def obstacle(self) -> str | None:
        """The name of the decorator that no gate can be put beneath, if there is one."""
        decorators, view = self._stack()
        if not decorators or _is_placed(view) or any(_holders(decorators[-1], view)):
            return None
        # wraps() has overwritten a wrapper's own name and module, but not its code's.
        layer = decorators[-1]
        if type(layer) is FunctionType:
            name = layer.__code__.co_qualname.rpartition(".<locals>")[0] or layer.__code__.co_name
            return f"{layer.__globals__.get('__name__')}.{name}"
        return f"{type(layer).__module__}.{type(layer).__qualname__}"

    def place_gate(self, enter: Callable[[View, Callable[[], Any]], Any]) -> View | None:
        """Return the gate, or ``None`` if the function is bare and the gate may as well be outside.

        Apps share their views, so a gate is placed once, and ``enter`` decides whom it stops.
        """
        with _placing:
            decorators, view = self._stack()
            if _is_placed(view):
                return view  # type: ignore[no-any-return]
            if not decorators and not isinstance(view, FunctionType if self._class else ()):
                return None
            gate = gated(view, enter)
            setattr(gate, _PLACED, gate)
            if not decorators:
                setattr(self._class, self._attribute, gate)
                return gate
            for replace in list(_holders(decorators[-1], view)):
                replace(gate)
            decorators[-1].__wrapped__ = gate
            return gate

    def _stack(self) -> Stack:
        if self._class is None:
            return Stack.of(self._function)
        return Stack.of(inspect.getattr_static(self._class, self._attribute, None))


def _is_placed(view: Any) -> bool:
    return view is not None and getattr(view, _PLACED, None) is view


def _unbound(view: Any) -> Any:
    while isinstance(view, MethodType | staticmethod | classmethod | partial):
        view = view.func if isinstance(view, partial) else view.__func__
    return view


def _wrapped_by(layer: Any) -> Any:
    if hasattr(layer, "__wrapped__") or type(layer) is not FunctionType:
        return getattr(layer, "__wrapped__", None)
    # Without wraps(), a decorator shows itself by a borrowed name, or by passing everything on.
    held = [f for _, f in _cells(layer) if type(f) is FunctionType and f is not layer]
    if layer.__code__.co_name != layer.__name__:
        held = [function for function in held if function.__name__ == layer.__name__]
    elif layer.__code__.co_flags & _TAKES_ANYTHING != _TAKES_ANYTHING:
        return None
    return held[0] if len(held) == 1 else None


def _cells(function: FunctionType) -> Iterator[tuple[CellType, Any]]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):
            yield cell, cell.cell_contents


def _holders(layer: Any, view: Any) -> Iterator[Callable[[View], None]]:
    """For each place in which a decorator keeps ``view``, a way to put something else there."""
    if type(layer) is FunctionType:
        for cell, content in _cells(layer):
            if content is view:
                yield partial(setattr, cell, "cell_contents")
    else:
        for name, value in getattr(layer, "__dict__", {}).items():
            if value is view and name != "__wrapped__":
                yield partial(setattr, layer, name)
