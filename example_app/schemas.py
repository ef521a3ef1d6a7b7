"""Defines the base schema and the fields that the APIs share."""

from typing import Any

import marshmallow
from marshmallow import fields, validate

from .database import MAX_TEXT

MAX_AMOUNT = 10**12


class Schema(marshmallow.Schema):
    """A schema whose fields are snake_case in Python and camelCase in JSON."""

    def on_bind_field(self, field_name: str, field_obj: Any) -> None:
        first, *rest = field_name.split("_")
        field_obj.data_key = first + "".join(word.title() for word in rest)


def integer(lowest: int, highest: int) -> fields.Integer:
    # Without strict, 12.5 would pass as 12.
    return fields.Integer(required=True, strict=True, validate=validate.Range(lowest, highest))


def money() -> fields.Integer:
    """Return a field for an amount in minor units, such as cents."""
    return integer(1, MAX_AMOUNT)


def text() -> fields.String:
    return fields.String(required=True, validate=[validate.Length(1, MAX_TEXT), _storable])


def identifier() -> fields.String:
    # The lookahead is the end of the text in Python and in OpenAPI alike; `$` lets "\n" through.
    pattern = rf"^[A-Za-z0-9._:-]{{1,{MAX_TEXT}}}(?![\s\S])"
    error = f"Must be 1 to {MAX_TEXT} letters, digits or any of . _ : -"
    return fields.String(required=True, validate=validate.Regexp(pattern, error=error))


def _storable(value: str) -> None:
    if any(char < " " or "\ud800" <= char <= "\udfff" for char in value):
        raise marshmallow.ValidationError("Must not hold control characters or lone surrogates.")


class PlayerSchema(Schema):
    id = fields.UUID(dump_only=True)
    name = text()
    balance = fields.Integer(dump_only=True)
