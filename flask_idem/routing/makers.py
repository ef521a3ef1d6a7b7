"""Tells a decorator's wrapper from a view in an app factory, where both close over a function.

The two look alike from the inside. They differ in the function that defined them, their *maker*: a
decorator returns a function, and a factory returns an app or nothing.
"""

import ast
import linecache
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import lru_cache
from types import FunctionType

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


def may_be_made_by_a_decorator(function: FunctionType, held: Collection[str]) -> bool:
    """Tell whether the function's maker returns it, or one of the names that it has ``held``.

    Without the maker's source there is no telling, which counts as a yes.
    """
    code = function.__code__
    maker = maker_of(code.co_qualname).rpartition(".")[2]
    source = "".join(linecache.getlines(code.co_filename, function.__globals__))
    for node in _functions_in(source):
        if node.name == maker and node.lineno <= code.co_firstlineno <= (node.end_lineno or 0):
            return not {code.co_name, *held}.isdisjoint(_returned_names(node))
    return bool(maker)


def maker_of(qualified_name: str) -> str:
    """Return the qualified name of the function in which this one was defined, if any."""
    return qualified_name.rpartition(".<locals>")[0]


@lru_cache(4)
def _functions_in(source: str) -> list[ast.FunctionDef | ast.AsyncFunctionDef]:
    with suppress(SyntaxError):  # The file may have changed since it was imported.
        return [node for node in ast.walk(ast.parse(source)) if isinstance(node, _FUNCTIONS)]
    return []


def _returned_names(node: ast.AST) -> Iterator[str]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Return):
            yield from _names_in(child.value)
        elif not isinstance(child, _FUNCTIONS):
            yield from _returned_names(child)


def _names_in(value: ast.expr | None) -> list[str]:
    """List the functions that an expression may give, as they are or wrapped once more."""
    match value:
        case ast.Name(name):
            return [name]
        case ast.Lambda():
            return ["<lambda>"]
        case ast.IfExp(_, one, other):
            return _names_in(one) + _names_in(other)
        case ast.Call(_, arguments):
            return [name for argument in arguments for name in _names_in(argument)]
    return []
