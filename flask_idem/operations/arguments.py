"""Checks what an operator has given: ids, callers, texts, answers, limits and cursors."""

import json
import re
from collections.abc import Iterable
from itertools import islice
from typing import NoReturn, TypeVar

from ..errors import UsageError
from ..storage import identity
from ..storage.case_index import Position

T = TypeVar("T")

#: How many rows with payloads are read at once.
PAGE = 200

WHOLE_SCOPES_ONLY = "Only a whole caller can be found: not a wildcard, nor a part such as a tenant."

_CURSOR = re.compile(r"([0-9]{1,18})-([0-9a-f]{64})")
_HEADER = re.compile(r"([\w-]+): *([ -~]*)", re.ASCII)
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")


def id_of(text: str) -> bytes:
    try:
        return identity.parse_id(text)
    except (TypeError, ValueError) as error:
        raise UsageError(f"That is not a case: {error}.") from None


def caller_of(caller: object) -> tuple[str, ...]:
    if isinstance(caller, tuple) and any(part in (None, ..., "*") for part in caller):
        raise UsageError(WHOLE_SCOPES_ONLY)
    return identity.as_parts(caller, "A caller")


def checked_text(text: object, name: str, length: int) -> str | None:
    """Return ``text``, or raise a ``UsageError`` if not every database could store it."""
    if text is None:
        return None
    if not isinstance(text, str) or len(text) > length or _UNSTORABLE.search(text):
        raise UsageError(f"{name}= is text of at most {length:,} characters, with no NUL.")
    return text


def json_body(text: str) -> bytes:
    """Check a JSON text and return it unchanged, since decoding could alter an amount's digits."""
    try:
        json.loads(text, parse_constant=_refuse_constant)
        return text.encode()
    except (ValueError, RecursionError) as error:
        raise UsageError(f"The body is not valid JSON: {error}.") from None


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"JSON has no {name}")


def headers_of(lines: Iterable[str]) -> dict[str, str]:
    headers: dict[str, str] = {}
    for line in filter(None, map(str.strip, lines)):
        if not (header := _HEADER.fullmatch(line)):
            raise UsageError("Write each header as 'Name: value', in ASCII.")
        if header[1].lower() in map(str.lower, headers):
            raise UsageError(f"Give the header {header[1]} only once.")
        headers[header[1]] = header[2]
    return headers


def first(items: Iterable[T], limit: int | None) -> list[T]:
    if limit is not None and not (type(limit) is int and 0 <= limit < 2**31):
        raise UsageError("limit= is a number of 0 or more.")
    return list(islice(items, limit))


def cursor_of(position: Position) -> str:
    return f"{position.time}-{position.id.hex()}"


def position_of(after: object) -> Position | None:
    """Parse ``after``, which is a cursor or an item that has one."""
    if after is None:
        return None
    if not (cursor := _CURSOR.fullmatch(str(getattr(after, "cursor", after)))):
        raise not_a_cursor()
    return Position(int(cursor[1]), bytes.fromhex(cursor[2]))


def not_a_cursor() -> UsageError:
    return UsageError("after= takes the last item of a page, or its cursor.")
