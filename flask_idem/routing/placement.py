"""Finds the view that answers an endpoint, and puts a gate in front of it."""

import inspect
import threading
from collections.abc import Callable
from functools import partial, wraps
from traceback import walk_stack
from types import FunctionType
from typing import Any

from flask import Flask
from flask.views import MethodView

from .layers import Stack, is_placed, real_name
from .marks import DECORATION, Decoration, View, is_exempt
from .stand_in import StandIn

#: Gets a gate and a call of the view behind it, and makes that call if the request may pass.
Enter = Callable[[View, Callable[[], Any]], Any]

_placing = threading.Lock()


def gated(view: View, enter: Callable[[Callable[[], Any]], Any]) -> View:
    """Wrap ``view`` so that each call goes through ``enter``. An async view stays async."""

    def gate(*args: Any, **kwargs: Any) -> Any:
        return enter(partial(view, *args, **kwargs))

    async def async_gate(*args: Any, **kwargs: Any) -> Any:
        result = gate(*args, **kwargs)
        return await result if inspect.isawaitable(result) else result

    return wraps(view)(async_gate if inspect.iscoroutinefunction(view) else gate)


class Endpoint:
    """The view for one HTTP method of one endpoint: a function, or a method of a class."""

    def __init__(self, app: Flask, name: str, method: str) -> None:
        self._function = app.view_functions.get(name)
        self._method = method.lower()
        classes = (getattr(layer, "view_class", None) for layer in _layers_of(self._function))
        self._class = next(filter(inspect.isclass, classes), None)
        has_method = self._class and issubclass(self._class, MethodView)
        has_method = has_method and hasattr(self._class, self._method)
        self._attribute = self._method if has_method else "dispatch_request"

    def _layers(self) -> list[Any]:
        """List everything that may have one of our marks, from the outermost in."""
        # Some class-based views list decorators to be applied anew for each request.
        listed = getattr(self._class, "method_decorators", None) or ()
        listed = listed.get(self._method, ()) if isinstance(listed, dict) else listed
        return [
            *_layers_of(self._function),
            *_layers_of(getattr(self._class, "dispatch_request", None)),
            *reversed(listed),
            *_layers_of(getattr(self._class, self._attribute, None)),
        ]

    @property
    def view_name(self) -> str:
        view = self._class or Stack.of(self._function).view
        return f"{getattr(view, '__module__', '')}.{getattr(view, '__qualname__', '')}"

    def running_decorators(self) -> list[str]:
        """Name the view's decorators that the calling code is inside, from the innermost out."""
        view, running = self._stack().view, {}
        names = {real_name(layer) for layer in self._layers() if layer is not view}
        for frame, _ in walk_stack(inspect.currentframe()):
            place = f"{frame.f_globals.get('__name__')}.{frame.f_code.co_qualname}."
            running[max((n for n in names if place.startswith(f"{n}.")), default="")] = True
        return [
            name for name in running if name.partition(".")[0] not in ("", "flask", "flask_idem")
        ]

    def is_exempt(self) -> bool:
        return any(map(is_exempt, self._layers()))

    def decorations(self) -> list[Decoration]:
        marks = (getattr(layer, DECORATION, None) for layer in self._layers())
        return list(dict.fromkeys(mark for mark in marks if isinstance(mark, Decoration)))

    def decoration_above_the_route(self) -> Decoration | None:
        """Find an ``@idempotent`` that was put above the route decorator, where it has no effect.

        The view's name in its module then refers to our wrapper, which Flask never saw.
        """
        view = self._function
        if not isinstance(view, FunctionType):
            return None
        named = getattr(inspect.getmodule(view), view.__name__, None)
        is_same = isinstance(named, FunctionType) and inspect.unwrap(named) is inspect.unwrap(view)
        return getattr(named, DECORATION, None) if is_same else None

    def obstacle(self) -> str | None:
        """Return the name of the decorator that no gate can be put beneath, if there is one."""
        with _placing:
            stack = self._stack()
            if is_placed(stack.view):
                return None
            if stack.decorators:
                return None if stack.slots_of_view() else real_name(stack.decorators[-1])
        is_replaceable = type(stack.view) in (FunctionType, staticmethod, classmethod)
        return None if self._class is None or is_replaceable else real_name(stack.view)

    def place_gate(self, enter: Enter) -> View | None:
        """Put a gate beneath the view's decorators, and return it.

        Return ``None`` if there are no decorators and the gate may as well be outside the view.
        Apps share their views, so a gate is placed once, and ``enter`` decides which requests it
        applies to.
        """
        with _placing:
            stack = self._stack()
            view, slots = stack.view, stack.slots_of_view()
            if not slots and type(view) in (staticmethod, classmethod):
                view = view.__func__
            for found in (view, *(slot.content for slot in slots)):
                if is_placed(found):
                    return found  # type: ignore[no-any-return]
            gate: View = StandIn(view, gated(view, lambda call: enter(gate, call)))
            if slots:
                for slot in slots:
                    slot.put(gate)
            elif owner := self._owner():
                method = gate if view is stack.view else type(stack.view)(gate)
                setattr(owner, self._attribute, method)
            else:
                return None
            return gate

    def _owner(self) -> type | None:
        """Return the class that defines the method. A gate on a subclass could hide a mixin's."""
        bases = self._class.__mro__ if self._class else ()
        owner = next((base for base in bases if self._attribute in vars(base)), None)
        return None if owner is MethodView else owner

    def _stack(self) -> Stack:
        if self._class is None:
            return Stack.of(self._function)
        return Stack.of(inspect.getattr_static(self._class, self._attribute, None))


def _layers_of(view: Any) -> list[Any]:
    stack = Stack.of(view)
    return [view, *stack.decorators, stack.view]
