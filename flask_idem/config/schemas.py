"""Checking values against the marshmallow fields in a class's annotations."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from marshmallow import Schema


@cache
def schema_of(declaration: type) -> Schema:
    fields = {name: hint.__metadata__[0] for name, hint in declaration.__annotations__.items()}
    return Schema.from_dict(fields)()


def describe_faults(faults: Mapping[str, Any], spell: Callable[[str], str]) -> str:
    return " ".join(
        f"{spell(name)}: {' '.join(fault) if isinstance(fault, list) else fault}"
        for name, fault in faults.items()
    )
