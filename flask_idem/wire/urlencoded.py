"""Reads a URL-encoded form or a query string, one field at a time.

The fields are exactly those of ``parse_qsl``, and stored fingerprints depend on that. But that
function keeps an object for each field and each ``%``, which can take 200 times the form's size.
"""

import re
from collections.abc import Iterator
from io import StringIO

_SLICE_BYTES = 16 * 1024
#: An escape and what follows it, up to a character that ``unicode_escape`` would misread.
_ESCAPED = re.compile(r"(?s)%[0-9A-Fa-f]{2}.*?(?=[^\0-\[\]-\x7f]|%(?![0-9A-Fa-f]{2})|\Z)")


def fields(encoded: bytes) -> Iterator[tuple[str, str]]:
    """Yield each name and value. Bytes that are not UTF-8 become surrogates, so none is lost."""
    start = 0
    while start < len(encoded):
        end = encoded.find(b"&", start + _SLICE_BYTES) + 1 or len(encoded)
        text = encoded[start:end].decode(errors="surrogateescape").replace("+", " ")
        for pair in filter(None, text.split("&")):
            name, _, value = pair.partition("=")
            yield (_unquote(name), _unquote(value)) if "%" in pair else (name, value)
        start = end


def _unquote(text: str) -> str:
    if "%" not in text:
        return text
    out, end = StringIO(), 0
    for match in _ESCAPED.finditer(text):
        data = match[0].replace("%", r"\x").encode().decode("unicode_escape").encode("latin-1")
        out.write(text[end : match.start()] + data.decode(errors="surrogateescape"))
        end = match.end()
    return out.getvalue() + text[end:]
