"""Cutting JSON into pieces that can each be parsed alone.

Parsed whole, a large body could take over twice the memory that the view needs for it, since each
float keeps its text. So it is cut before a comma, and each piece gets the brackets that it lacks,
with marks to show where. The body is valid if all the pieces are::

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
#: Random, so that no caller can send them.
EARLIER, MORE = token_hex(16), token_hex(16)

_REOPEN = {ord("["): b"[", ord("{"): f'{{"{EARLIER}":'.encode()}
_BREAK_OFF = {ord("["): f',"{MORE}"]'.encode(), ord("{"): f',"{MORE}":null}}'.encode()}
_ROOM_FOR_MARKS = 100 * MAX_DEPTH
_UP_TO_COMMA = re.compile(rb'[^",]*+(?:"[^"]*+"[^",]*+)*+(?=,)')
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")


class TooDeep(ValueError):
    pass


def whole(data: bytes) -> bytes:
    """In UTF-8, from any encoding that Flask accepts."""
    if not data.isascii() or 0 in data:
        data = data.decode(detect_encoding(data), "surrogatepass").encode("utf-8", "surrogatepass")
    if data.count(b"[") + data.count(b"{") > MAX_DEPTH:
        _nest(b"", _structure(_blank_escapes(data))[0])
    return data


def pieces(file: IO[bytes]) -> Iterator[memoryview]:
    """As ``whole``, but about ``PIECE_BYTES`` at a time. Each piece lasts until the next."""
    # One string may be the whole body, and a buffer that grew to that would leave holes in the
    # heap. Mapped memory costs only what is touched, and is given back.
    piece = mmap(-1, 2 * file.seek(0, SEEK_END) + _ROOM_FOR_MARKS)
    unclosed = unfinished = b""
    for chunk in _as_utf8(file):
        window = _blank_escapes(unfinished + chunk)
        if piece.tell() and (head := _UP_TO_COMMA.match(window)):
            unclosed = _nest(unclosed, _structure(head[0])[0])
            if not unclosed:
                raise ValueError("There is a comma outside all brackets.")
            comma = head.end() - len(unfinished)
            piece.write(chunk[:comma] + b"".join(_BREAK_OFF[each] for each in unclosed[::-1]))
            yield memoryview(piece)[: piece.tell()]
            piece.seek(0)
            piece.write(b"".join(_REOPEN[each] for each in unclosed) + b"null")
            chunk, window = chunk[comma:], window[head.end() :]
        piece.write(chunk)
        brackets, is_in_string = _structure(window)
        unclosed = _nest(unclosed, brackets)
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
    return text.replace(b"\\\\", b"__").replace(b'\\"', b"__") if b"\\" in text else text


def _structure(text: bytes) -> tuple[bytes, bool]:
    """The brackets outside strings, and whether the text ends inside one."""
    marks = text.translate(None, _NOT_STRUCTURE)
    quotes = marks.count(b'"')
    if is_in_string := quotes % 2 == 1:
        marks = marks.rpartition(b'"')[0]
    if marks.count(b'""') == quotes // 2:  # As is usual, no string holds a bracket.
        return marks.translate(None, b'"'), is_in_string
    return b"".join(marks.replace(b'""', b"").split(b'"')[::2]), is_in_string


def _nest(unclosed: bytes, brackets: bytes) -> bytes:
    """The brackets that are open after these further ones."""
    # Most are gone with the two innermost levels.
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
    return max(accumulate(memoryview(brackets.translate(_STEPS)).cast("b"), initial=0))
