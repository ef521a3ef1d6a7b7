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
    makers = [node for node in _functions_in(source) if node.name == maker]
    returned = {name for node in makers for name in _returned_names(node)}
    return not returned.isdisjoint({code.co_name, *held}) if makers else bool(maker)


def maker_of(qualified_name: str) -> str:
    """Return the qualified name of the function in which this one was defined, if any."""
    return qualified_name.rpartition(".<locals>")[0]


@lru_cache(4)
def _functions_in(source: str) -> list[ast.FunctionDef | ast.AsyncFunctionDef]:
    with suppress(SyntaxError):  # The file may have changed since it was imported.
        return [node for node in ast.walk(ast.parse(source)) if isinstance(node, _FUNCTIONS)]
    return []


def _returned_names(maker: ast.AST) -> set[str]:
    """Return the names that a function returns, and those that were assigned to them."""
    statements, names = list(_own_nodes(maker)), set[str]()
    for node in reversed(statements):
        if isinstance(node, ast.Return) or (
            isinstance(node, ast.Assign) and names.intersection(_names_in(node.targets[0]))
        ):
            names.update(_names_in(node.value))
    return names


def _own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, _FUNCTIONS):
            yield child
            yield from _own_nodes(child)


def _names_in(value: ast.expr | None) -> list[str]:
    """List the functions that an expression may give, as they are or wrapped once more."""
    match value:
        case ast.Name(name):
            return [name]
        case ast.Lambda():
            return ["<lambda>"]
        case ast.IfExp(_, one, other):
            return _names_in(one) + _names_in(other)
        case ast.Call(_, arguments, keywords):
            # Several keywords are a factory's bundle of things, such as a SimpleNamespace.
            given = [*arguments, keywords[0].value] if len(keywords) == 1 else arguments
            return [name for argument in given for name in _names_in(argument)]
    return []
