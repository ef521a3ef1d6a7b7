"""JSON whose numbers stay as they were written, so that no two amounts are ever merged.

Whatever is not JSON, in an encoding that Flask accepts, is a ``ValueError``.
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
    return decode(whole(data))


def decode(piece: bytes | memoryview, decoder: json.Decoder[Any] = _ANYTHING) -> Any:
    try:
        return decoder.decode(piece)
    except DecodeError as error:
        raise ValueError(str(error)) from None


def member(pieces: Iterable[bytes | memoryview], name: str) -> object:
    """One member of an object, or ``None``. The others are checked, but not built."""
    text = b"null"
    for piece in pieces:
        try:
            text = bytes(_decoder_of(name).decode(piece).text) or text
        except ValidationError:  # It is no object.
            return None
        except DecodeError as error:
            raise ValueError(str(error)) from None
    return decode(text)


def with_member(data: bytes, name: str, value: object) -> bytes:
    """An object, with the text of its other members' values as it was."""
    return dumps(decode(whole(data), _TOP_LEVEL) | {name: value})


@cache
def _decoder_of(name: str) -> json.Decoder[Any]:
    return json.Decoder(defstruct("Member", [("text", Raw, Raw())], rename={"text": name}))
