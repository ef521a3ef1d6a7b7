"""`help()` explains each public name, and lists its parameters."""

import inspect
import re
from typing import Unpack, get_args, get_origin

import pytest

import flask_idem
from flask_idem import forms, otel, policies, testing

#: Only the library builds these, so their constructors are not part of the API.
RETURNED_TYPES = {
    "Erased",
    "HistoryEntry",
    "KeyRecord",
    "Once",
    "OnceRecord",
    "PendingTask",
    "RecoveryCase",
    "Task",
}


def public_callables():
    """Yield the name and the object of each public function, class and method."""
    for module in (flask_idem, forms, otel, policies, testing):
        for name in module.__all__:
            value = getattr(module, name)
            if inspect.isfunction(value) or inspect.isclass(value):
                yield name, value
            if inspect.isclass(value):
                yield from methods_of(name, value)
    yield from methods_of("attempt", type(flask_idem.attempt))


def methods_of(owner, cls):
    for name, value in vars(cls).items():
        is_override = any(hasattr(base, name) for base in cls.__bases__)
        if inspect.isfunction(value) and not name.startswith("_") and not is_override:
            yield f"{owner}.{name}", value


def parameters_of(value):
    """Return the parameters' names, with `**options: Unpack[...]` expanded to its keys."""
    if inspect.isclass(value) and issubclass(value, Exception) and "__init__" not in vars(value):
        return set()
    names = set()
    for name, parameter in inspect.signature(value).parameters.items():
        if get_origin(parameter.annotation) is Unpack:
            names.update(get_args(parameter.annotation)[0].__annotations__)
        elif name != "self":
            names.add(name)
    return names


#: These share another function's keyword options, and refer to it under the name given here.
SHARED_OPTIONS = {
    "Idempotency.protect": ("options", flask_idem.idempotent),
    "Idempotency.resolve": ("which", flask_idem.Idempotency.cases),
}
PUBLIC = dict(public_callables())


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_docstring_lists_exactly_the_parameters(name):
    value = PUBLIC[name]
    docstring = value.__doc__ or ""
    assert docstring.partition("\n")[0].endswith("."), "The first line is not a whole sentence."
    if name in RETURNED_TYPES:
        return
    listed, expected = set(re.findall(r":param (\w+): \S", docstring)), parameters_of(value)
    if name in SHARED_OPTIONS:
        options, documented_by = SHARED_OPTIONS[name]
        expected = expected - parameters_of(documented_by) | {options}
    assert listed == expected
