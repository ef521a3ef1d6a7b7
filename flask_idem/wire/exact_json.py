"""Parses and writes JSON with numbers kept as they were written.

Converting to floats could make two different amounts equal. Input may be in any encoding that Flask
accepts, and invalid JSON raises ``ValueError``.
"""

from collections.abc import Iterable
from functools import cache
from typing import Any

from msgspec import DecodeError, Raw, ValidationError, defstruct, json

from .json_pieces import whole

canonical = json.Encoder(order="sorted").encode
dumps = json.encode

_ANYTHING = json.Decoder(float_hook=Raw)
_TOP_LEVEL = json.Decoder(dict[str, Raw])


def loads(data: bytes) -> Any:
    """Parse a JSON document. Each float stays as ``Raw`` text."""
    return decode(whole(data))


def decode(piece: bytes | memoryview, decoder: json.Decoder[Any] = _ANYTHING) -> Any:
    """Parse UTF-8 JSON that has come from ``json_pieces``, which has checked its depth."""
    try:
        return decoder.decode(piece)
    except DecodeError as error:
        raise ValueError(str(error)) from None


def member(pieces: Iterable[bytes | memoryview], name: str) -> object:
    """Return one top-level member of a JSON object, or ``None`` if there is no such member.

    The other members are checked for syntax but not built, which saves memory.
    """
    text = b"null"
    for piece in pieces:
        try:
            text = bytes(_decoder_of(name).decode(piece).text) or text
        except ValidationError:  # The document is not an object.
            return None
        except DecodeError as error:
            raise ValueError(str(error)) from None
    return decode(text)


def with_member(data: bytes, name: str, value: object) -> bytes:
    """Return a JSON object with one member set. The text of the other values is unchanged."""
    return dumps(decode(whole(data), _TOP_LEVEL) | {name: value})


@cache
def _decoder_of(name: str) -> json.Decoder[Any]:
    """Build a decoder that keeps the raw text of the member ``name``, and skips the others."""
    return json.Decoder(defstruct("Member", [("text", Raw, Raw())], rename={"text": name}))
