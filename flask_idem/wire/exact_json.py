"""JSON whose numbers stay as they were written, so that no two amounts are ever merged."""

import json
from itertools import accumulate
from typing import Any

import msgspec

MAX_DEPTH = 100

_decoder = msgspec.json.Decoder(float_hook=msgspec.Raw)
canonical = msgspec.json.Encoder(order="sorted").encode
dumps = msgspec.json.encode

_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))


class TooDeep(ValueError):
    pass


def loads(data: bytes) -> Any:
    """Decode JSON in any encoding that Flask accepts. Anything else is a ``ValueError``."""
    encoding = json.detect_encoding(data)
    if encoding != "utf-8" or not data.isascii():
        data = data.decode(encoding, "surrogatepass").encode("utf-8", "surrogatepass")
    if _is_too_deep(data):
        raise TooDeep
    try:
        return _decoder.decode(data)
    except msgspec.DecodeError as error:
        raise ValueError(str(error)) from None


def _is_too_deep(data: bytes) -> bool:
    if data.count(b"[") + data.count(b"{") <= MAX_DEPTH:
        return False
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"") if b"\\" in data else data
    structure = unescaped.translate(_STEPS, _NOT_STRUCTURE).replace(b'""', b"")
    outside_strings = b"".join(structure.split(b'"')[::2])
    return max(accumulate(memoryview(outside_strings).cast("b")), default=0) > MAX_DEPTH
