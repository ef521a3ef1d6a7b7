"""Builds marshmallow schemas from the annotations of a class, and words their errors."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from marshmallow import Schema


@cache
def schema_of(declaration: type) -> Schema:
    """Build a schema from a class whose attributes are each ``Annotated[type, field]``."""
    fields = {name: hint.__metadata__[0] for name, hint in declaration.__annotations__.items()}
    return Schema.from_dict(fields)()


def describe_errors(errors: Mapping[str, Any], display_name: Callable[[str], str]) -> str:
    """Join marshmallow's errors into one message, with each field under its ``display_name``."""
    return " ".join(
        f"{display_name(name)}: {' '.join(error) if isinstance(error, list) else error}"
        for name, error in errors.items()
    )
