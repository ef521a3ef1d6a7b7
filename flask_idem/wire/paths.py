"""The fields that ``secrets=`` and ``ignore=`` name."""

from collections.abc import Collection, Iterator
from typing import Any


def names_field(path: str, field: str) -> bool:
    """A path names the end of a field's dotted name, or all of it if it starts with ``$.``."""
    if path.startswith("$."):
        return field.removeprefix(".") == path.removeprefix("$.")
    return f".{field}".endswith(f".{path}")


def locate(
    node: Any, paths: Collection[str], at: str = ""
) -> Iterator[tuple[str, dict[str, Any], str]]:
    """Each path that is found, with its object and member. Lists do not count in a path."""
    if isinstance(node, list):
        for item in node:
            if isinstance(item, list | dict):
                yield from locate(item, paths, at)
    elif isinstance(node, dict):
        for name, value in node.items():
            here = f"{at}.{name}"
            yield from ((path, node, name) for path in paths if names_field(path, here))
            if isinstance(value, list | dict):
                yield from locate(value, paths, here)
