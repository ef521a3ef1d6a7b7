"""Follows a view's decorators down to the view itself."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial, partialmethod
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

from .makers import maker_of, may_be_made_by_a_decorator
from .marks import View, is_marked
from .stand_in import StandIn, original_of

_TAKES_ANYTHING = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
_PLAIN_CALLABLES = (FunctionType, MethodType, partial, StandIn)


class Slot(NamedTuple):
    """A reference that a decorator holds, such as a closure cell, and a function to replace it."""

    name: str
    content: Any
    put: Callable[[View], None]


class Stack(NamedTuple):
    """A function and the decorators around it, from the outermost in."""

    decorators: list[Any]
    #: ``None`` if the last decorator does not show what it wraps, or may be the view itself.
    view: Any

    @classmethod
    def of(cls, view: Any) -> "Stack":
        """Unwrap ``view`` as far as the view function, or a gate that is already in place."""
        decorators: list[Any] = []
        while not is_placed(view):
            layer = _unbound(view)
            shown = _wrapped_by(layer)
            candidates = shown or _possibly_wrapped_by(layer)
            inner = [f for f in candidates if all(f is not seen for seen in decorators)]
            if not inner:
                break
            decorators.append(layer)
            # A gate beneath a mere helper would let the view's own effects repeat.
            inner = [f for f in inner if is_marked(f) or is_placed(f)] or (inner if shown else [])
            if len(inner) != 1:
                return cls(decorators, None)
            view = inner[0]
        return cls(decorators, view)

    def slots_of_view(self) -> list[Slot]:
        """Find where the last decorator keeps the view, which may be in a wrapper of its own."""
        holders, seen, view = self.decorators[-1:], set[int](), original_of(self.view)
        while holders and view is not None:
            seen.update(map(id, holders))
            slots = [slot for holder in holders for slot in _slots(holder)]
            if found := [slot for slot in slots if original_of(slot.content) is view]:
                return found
            holders = [f for _, f, _ in slots if _is_view_like(f) and id(f) not in seen]
        return []


def is_placed(view: Any) -> bool:
    """Tell whether ``view`` is a gate that ``protect()`` has placed."""
    return type(view) is StandIn


def real_name(layer: Any) -> str:
    """Return a decorator's own dotted name, from its code, which ``wraps`` does not overwrite."""
    if type(layer) is partial:
        return real_name(layer.func)
    if type(layer) is FunctionType:
        name = layer.__code__.co_qualname
        return f"{layer.__globals__.get('__name__')}.{maker_of(name) or name}"
    return f"{type(layer).__module__}.{type(layer).__qualname__}"


def _unbound(view: Any) -> Any:
    while True:
        if type(view) in (MethodType, staticmethod, classmethod):
            view = view.__func__
        # A partial that has been passed a view is a decorator, and not a view with arguments.
        elif type(view) is partialmethod or (type(view) is partial and not _wrapped_by(view)):
            view = view.func
        else:
            return view


def _wrapped_by(layer: Any) -> list[Any]:
    """Return the callables that ``layer`` shows itself to be a decorator of."""
    if is_placed(layer):
        return []
    if hasattr(layer, "__wrapped__"):
        return [layer.__wrapped__]
    # Without wraps(), a decorator shows itself by a borrowed name, or by passing everything on.
    code, name = _code_of(layer), getattr(layer, "__name__", None)
    is_borrowed = name is not None and name != getattr(code, "co_name", None)
    held = _held_by(layer) if is_borrowed else []
    if namesakes := [f for f in held if getattr(f, "__name__", None) == name]:
        return namesakes
    takes_anything = code is not None and code.co_flags & _TAKES_ANYTHING == _TAKES_ANYTHING
    return _given_to(layer) if takes_anything else []


def _possibly_wrapped_by(layer: Any) -> list[Any]:
    """Return what ``layer`` may be a decorator of, although it has a name and a signature."""
    given = [] if is_placed(layer) else _given_to(layer)
    if not given or type(layer) is not FunctionType:
        return given
    names = [name for name, content, _ in _slots(layer) if any(content is f for f in given)]
    return given if may_be_made_by_a_decorator(layer, names) else []


def _held_by(layer: Any) -> list[Any]:
    return [f for _, f, _ in _slots(layer) if _is_view_like(f) and original_of(f) is not layer]


def _given_to(layer: Any) -> list[Any]:
    """Return the functions that ``layer`` holds, except for those that were defined beside it."""
    if (code := _code_of(layer)) is None:
        return []
    held = _held_by(layer)
    if type(layer) is FunctionType:
        defaults = *(layer.__defaults__ or ()), *(layer.__kwdefaults__ or {}).values()
        held += filter(_is_view_like, defaults)
    return [f for f in held if not _are_siblings(getattr(f, "__qualname__", ""), code.co_qualname)]


def _code_of(layer: Any) -> CodeType | None:
    return getattr(layer if type(layer) is FunctionType else _call_of(layer), "__code__", None)


def _are_siblings(name: str, other: str) -> bool:
    """Tell whether two functions were defined in the same one, so neither decorates the other."""
    return name != other and maker_of(name) == maker_of(other) != ""


def _call_of(layer: Any) -> Any:
    return inspect.getattr_static(type(layer), "__call__", None)


def _is_view_like(value: Any) -> bool:
    # Nothing here may touch an attribute: a closure can hold a proxy such as current_user.
    if type(value) in _PLAIN_CALLABLES:
        return True
    return callable(value) and type(inspect.getattr_static(value, "__name__", None)) is str


def _slots(layer: Any) -> Iterator[Slot]:
    if type(layer) is FunctionType:
        for name, cell in zip(layer.__code__.co_freevars, layer.__closure__ or (), strict=True):
            with suppress(ValueError):
                yield Slot(name, cell.cell_contents, partial(setattr, cell, "cell_contents"))
    elif type(layer) is partial:
        for index, value in enumerate((layer.func, *layer.args)):
            yield Slot("", value, partial(_put_in_partial, layer, index))
        for name, value in layer.keywords.items():
            yield Slot(name, value, partial(layer.keywords.__setitem__, name))
    elif type(layer) is not MethodType:
        attributes = dict(getattr(layer, "__dict__", {}))
        attributes.pop("__wrapped__", None)
        if _calls_what_it_wraps(layer):
            attributes["__wrapped__"] = getattr(layer, "__wrapped__", None)
        for name, value in attributes.items():
            yield Slot(name, value, partial(setattr, layer, name))


def _calls_what_it_wraps(layer: Any) -> bool:
    """Tell whether the object calls its ``__wrapped__``. Most call a reference of their own."""
    code = getattr(_call_of(layer), "__code__", None)
    is_storage = inspect.isdatadescriptor(inspect.getattr_static(type(layer), "__wrapped__", None))
    return is_storage or "__wrapped__" in getattr(code, "co_names", ())


def _put_in_partial(layer: Any, index: int, value: View) -> None:
    parts = [layer.func, *layer.args]
    parts[index] = value
    layer.__setstate__((parts[0], tuple(parts[1:]), layer.keywords, vars(layer)))
