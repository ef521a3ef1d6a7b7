"""Turns arguments and results into text and back, so that they keep their types.

A value is stored as JSON. If it holds a ``Decimal``, a ``UUID``, a ``date`` or a ``datetime``, the
text is ``!`` and then the pair ``[value, types]``. The value has those as strings, and ``types``
mirrors the parts of it that lead to them. So no data of the user's can be taken for a tag.
"""

import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

_TAGGED = "!"
_PLAIN = frozenset({str, int, float, bool, type(None)})
_READERS: dict[str, Callable[[str], object]] = {
    "Decimal": Decimal,
    "UUID": UUID,
    "date": date.fromisoformat,
    "datetime": datetime.fromisoformat,
}

#: A type's name, or the types within a list or a dict by index or key. Empty for plain JSON.
Types = str | dict[str, "Types"]
#: Turns a value of another type into one that can be stored, or raises ``TypeError``.
Convert = Callable[[Any], Any]


def encode(value: object, convert: Convert | None = None, **options: Any) -> str:
    """Return the text to store for ``value``. ``options`` go to ``json.dumps``.

    A value that cannot be stored raises ``TypeError``, ``ValueError`` or ``RecursionError``. With
    no ``convert``, that includes other types, and keys that are not strings.
    """
    if convert is not None:  # Then a key that is not a string is treated as ``json`` treats it.
        with suppress(TypeError):
            return json.dumps(value, **options)
    plain, types = _split(value, convert)
    return (
        _TAGGED + json.dumps([plain, types], **options) if types else json.dumps(plain, **options)
    )


def decode(text: str) -> Any:
    """Return the value that ``encode`` turned into this text."""
    if not text.startswith(_TAGGED):
        return json.loads(text)
    return _restore(*json.loads(text[1:]))


def _split(value: Any, convert: Convert | None) -> tuple[object, Types]:
    """Return the value as plain JSON, and the types that this has lost."""
    plain: Any
    places: Iterable[tuple[int | str, Any]]
    if isinstance(value, dict):
        plain = {k if type(k) is str else _key(k, convert): item for k, item in value.items()}
        places = plain.items()
    elif isinstance(value, list | tuple):
        plain = list(value)
        places = enumerate(plain)
    else:
        return _split_scalar(value, convert)
    types: dict[str, Types] = {}
    for place, item in places:
        if type(item) not in _PLAIN:  # Most items are, and a call for each would triple the time.
            plain[place], inner = _split(item, convert)
            if inner:
                types[place if isinstance(place, str) else str(place)] = inner
    return plain, types


def _split_scalar(value: Any, convert: Convert | None) -> tuple[object, Types]:
    if value is None or isinstance(value, str | int | float):
        return value, ""
    if isinstance(value, datetime):
        zone = value.tzinfo.key if isinstance(value.tzinfo, ZoneInfo) else None
        if zone and value.date() in (date.min, date.max):
            raise ValueError(f"{value} could not be read back in its zone")
        return value.isoformat(), f"datetime {zone}" if zone else "datetime"
    if isinstance(value, date):
        return value.isoformat(), "date"
    if isinstance(value, Decimal | UUID):
        return str(value), "UUID" if isinstance(value, UUID) else "Decimal"
    if convert is None:
        raise TypeError(f"a {type(value).__name__} cannot be stored")
    return _split(convert(value), convert)


def _key(key: object, convert: Convert | None) -> str:
    if isinstance(key, str):
        return key
    if convert is None or not (key is None or isinstance(key, int | float)):
        raise TypeError(f"the keys of a dict must be strings, and one is a {type(key).__name__}")
    return json.dumps(key)


def _restore(plain: Any, types: Types) -> Any:
    if isinstance(types, str):
        name, _, zone = types.partition(" ")
        value: Any = _READERS[name](plain)
        return value.astimezone(ZoneInfo(zone)) if zone else value
    for key, inner in types.items():
        place = int(key) if isinstance(plain, list) else key
        plain[place] = _restore(plain[place], inner)
    return plain
