"""Cuts a JSON body into pieces that can each be parsed alone.

Parsed whole, a large body could take over twice the memory that the view needs for it, since each
float keeps its text. So the body is cut before a comma, and each piece gets the brackets that it
lacks. The mark ``MORE`` shows that a container continues in the next piece, and ``EARLIER`` or a
leading item stands for what came before. The body is valid if all the pieces are::

    {"a":[1,2                  {"a":[1,2,"MORE"],"MORE":null}
    ,3,4],"b":5}               {"EARLIER":[null,3,4],"b":5}
"""

import re
from codecs import iterdecode
from collections.abc import Iterable, Iterator
from functools import partial
from io import SEEK_END
from itertools import accumulate
from json import detect_encoding
from mmap import mmap
from secrets import token_hex
from typing import IO

MAX_DEPTH = 100
PIECE_BYTES = 64 * 1024
#: The marks are random, so that no caller can send them.
EARLIER, MORE = token_hex(16), token_hex(16)

_REOPEN = {ord("["): b"[", ord("{"): f'{{"{EARLIER}":'.encode()}
_CLOSE_WITH_MARK = {ord("["): f',"{MORE}"]'.encode(), ord("{"): f',"{MORE}":null}}'.encode()}
_ROOM_FOR_MARKS = 100 * MAX_DEPTH
_UP_TO_COMMA = re.compile(rb'[^",]*+(?:"[^"]*+"[^",]*+)*+(?=,)')
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))
_DEPTH_CHANGES = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")


class TooDeep(ValueError):
    """Raised for JSON that is nested more than ``MAX_DEPTH`` levels deep."""


def whole(data: bytes) -> bytes:
    """Convert a body to UTF-8, from any encoding that Flask accepts, and check its depth."""
    if not data.isascii() or 0 in data:
        data = data.decode(detect_encoding(data), "surrogatepass").encode("utf-8", "surrogatepass")
    if data.count(b"[") + data.count(b"{") > MAX_DEPTH:
        _still_open(b"", _brackets_of(_blank_escapes(data))[0])
    return data


def pieces(file: IO[bytes]) -> Iterator[memoryview]:
    """Yield a body as UTF-8 pieces of about ``PIECE_BYTES`` each, and check its depth.

    The pieces share one buffer, so each is valid only until the next is requested.
    """
    # One string may be the whole body, and a buffer that grew to that would leave holes in the
    # heap. Mapped memory costs only what is touched, and is given back.
    piece = mmap(-1, 2 * file.seek(0, SEEK_END) + _ROOM_FOR_MARKS)
    unclosed = unfinished = b""
    for chunk in _as_utf8(file):
        window = _blank_escapes(unfinished + chunk)
        if piece.tell() and (head := _UP_TO_COMMA.match(window)):
            unclosed = _still_open(unclosed, _brackets_of(head[0])[0])
            if not unclosed:
                raise ValueError("There is a comma outside all brackets.")
            comma = head.end() - len(unfinished)
            piece.write(chunk[:comma] + b"".join(_CLOSE_WITH_MARK[each] for each in unclosed[::-1]))
            yield memoryview(piece)[: piece.tell()]
            piece.seek(0)
            piece.write(b"".join(_REOPEN[each] for each in unclosed) + b"null")
            chunk, window = chunk[comma:], window[head.end() :]
        piece.write(chunk)
        brackets, is_in_string = _brackets_of(window)
        unclosed = _still_open(unclosed, brackets)
        # The next chunk may begin in a string, and in an escape.
        unfinished = b'"' * is_in_string + b"\\" * window.endswith(b"\\")
    yield memoryview(piece)[: piece.tell()]


def _as_utf8(file: IO[bytes]) -> Iterable[bytes]:
    file.seek(0)
    encoding = detect_encoding(file.read(4))
    file.seek(0)
    texts = iterdecode(iter(partial(file.read, PIECE_BYTES), b""), encoding, "surrogatepass")
    return (text.encode("utf-8", "surrogatepass") for text in texts)


def _blank_escapes(text: bytes) -> bytes:
    """Overwrite escaped quotes and backslashes, so that each quote left starts or ends a string."""
    return text.replace(b"\\\\", b"__").replace(b'\\"', b"__") if b"\\" in text else text


def _brackets_of(text: bytes) -> tuple[bytes, bool]:
    """Return the brackets that are outside strings, and whether the text ends inside a string."""
    marks = text.translate(None, _NOT_STRUCTURE)
    quotes = marks.count(b'"')
    if is_in_string := quotes % 2 == 1:
        marks = marks.rpartition(b'"')[0]
    if marks.count(b'""') == quotes // 2:  # As is usual, no string holds a bracket.
        return marks.translate(None, b'"'), is_in_string
    return b"".join(marks.replace(b'""', b"").split(b'"')[::2]), is_in_string


def _still_open(unclosed: bytes, brackets: bytes) -> bytes:
    """Return the brackets that are open once ``brackets`` have followed ``unclosed``.

    Raise ``TooDeep`` if the nesting passes ``MAX_DEPTH`` on the way.
    """
    # Dropping empty pairs removes up to two levels, and leaves few brackets for the slow loop.
    outer, room = brackets.replace(b"[]", b"").replace(b"{}", b""), MAX_DEPTH - len(unclosed)
    if _depth(outer) + 2 > room and _depth(brackets) > room:
        raise TooDeep
    stack = list(unclosed)
    for bracket in outer:
        if bracket in _REOPEN:
            stack.append(bracket)
        elif stack:
            stack.pop()
        else:
            raise ValueError("A bracket is closed that was never opened.")
    return bytes(stack)


def _depth(brackets: bytes) -> int:
    """Return the deepest nesting that a run of brackets reaches."""
    return max(accumulate(memoryview(brackets.translate(_DEPTH_CHANGES)).cast("b"), initial=0))
