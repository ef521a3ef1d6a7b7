"""Turns callers and keys into record ids.

Stored records are found by these ids, so no byte of their computation may change.
"""

import os
from collections.abc import Iterable
from hashlib import sha256
from uuid import UUID

from ..config.options import Id
from ..errors import UsageError

#: An id starts with its caller's hash, so one caller's records are one range of the index.
CALLER_BYTES = 12
ID_BYTES = 32


def digest(parts: Iterable[str | bytes]) -> bytes:
    """Hash a sequence of parts.

    Each part is preceded by its length, so that two different sequences never give the same input.
    """
    hashed = sha256()
    for part in parts:
        data = part.encode("utf-8", "surrogatepass") if isinstance(part, str) else part
        hashed.update(b"%d:%b" % (len(data), data))
    return hashed.digest()


def as_parts(value: object, what: str) -> tuple[str, ...]:
    """Convert a scope or a key to a tuple of strings, so that ``7`` and ``"7"`` are the same.

    ``what`` names the value in the error that is raised if it is not a stable id.
    """
    if type(value) is str or type(value) is int:
        return (str(value),)
    parts = value if isinstance(value, tuple) else (value,)
    for part in parts:
        if isinstance(part, bool) or not isinstance(part, Id):
            raise UsageError(
                f"{what} must be a stable id: a str, an int, a UUID or a tuple of them,"
                f" not {type(part).__name__}."
            )
    # An enum's str() is its name, which can change while its value stays.
    return tuple(str(getattr(part, "value", part)) for part in parts)


def random_number() -> int:
    """Return a random number that fits a signed BIGINT."""
    return int.from_bytes(os.urandom(8)) >> 1


def parse_id(text: str) -> bytes:
    parsed = bytes.fromhex(text)
    if len(parsed) != ID_BYTES:
        raise ValueError(f"a record id is {2 * ID_BYTES} hexadecimal digits")
    return parsed


def caller_prefix(caller: tuple[str, ...]) -> bytes:
    return digest(caller)[:CALLER_BYTES]


def last_with(prefix: bytes) -> bytes:
    """Return the highest id that starts with ``prefix``."""
    return prefix.ljust(ID_BYTES, b"\xff")


def request_id(caller: tuple[str, ...], source: str, key: str) -> bytes:
    return caller_prefix(caller) + digest((source, key, *caller))[CALLER_BYTES:]


def request_secret(caller: tuple[str, ...], source: str, key: str) -> bytes:
    """Return the secret that seals a request's response and salts its fingerprint.

    It is never stored, and cannot be computed from the record's id.
    """
    return digest(("secret", source, key, *caller))


def binding_id(record_id: bytes) -> bytes:
    """Return the id of a record's binding. The two are adjacent, so one index page holds both."""
    return record_id[:-1] + bytes([record_id[-1] ^ 1])


def redirect_id(record_id: bytes, fingerprint: bytes) -> bytes:
    """Return the id under which a 307 or 308 is stored.

    The key's own id has to stay free for the request that follows the redirect.
    """
    return record_id[:CALLER_BYTES] + digest(("redirect", record_id, fingerprint))[CALLER_BYTES:]


def domain_id(name: str, key: tuple[str, ...]) -> bytes:
    return digest(("domain", name, *key))


def task_id(name: str, key: tuple[str, ...]) -> bytes:
    return digest(("task", name, *key))


def pointer_id(caller: tuple[str, ...], record_id: bytes) -> bytes:
    """Return an id in the caller's range for a row that leads to ``record_id``."""
    return caller_prefix(caller) + digest(("pointer", record_id))[CALLER_BYTES:]


def derived_key(record_id: bytes, name: str) -> str:
    # Shaped as a version 4 UUID, the one format that nearly every provider accepts.
    return str(UUID(bytes=digest(("derived", record_id, name))[:16], version=4))
