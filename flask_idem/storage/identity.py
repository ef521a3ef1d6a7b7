"""How callers and keys become record ids. Stored records depend on every byte of this."""

from collections.abc import Iterable
from hashlib import sha256
from uuid import UUID

from ..config.options import Id
from ..errors import UsageError

#: An id starts with its caller's hash, so one caller's records are one range of the index.
CALLER_BYTES = 12
ID_BYTES = 32


def digest(parts: Iterable[str | bytes]) -> bytes:
    """Hash a sequence. Each part is led by its length, so no two sequences run together."""
    hashed = sha256()
    for part in parts:
        data = part.encode("utf-8", "surrogatepass") if isinstance(part, str) else part
        hashed.update(b"%d:" % len(data))
        hashed.update(data)
    return hashed.digest()


def as_parts(value: object, what: str) -> tuple[str, ...]:
    """Spell a scope or a domain key as text, so that ``7`` and ``"7"`` are the same."""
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
    """Seals a response and keys a fingerprint. It is never stored, and no id gives it away."""
    return digest(("secret", source, key, *caller))


def binding_id(record_id: bytes) -> bytes:
    """The record's neighbour in the index, so that one page answers for both."""
    return record_id[:-1] + bytes([record_id[-1] ^ 1])


def redirect_id(record_id: bytes, fingerprint: bytes) -> bytes:
    """Where a 307 or 308 is kept, apart from the key that goes on to the request's new address."""
    return record_id[:CALLER_BYTES] + digest(("redirect", record_id, fingerprint))[CALLER_BYTES:]


def domain_id(name: str, key: tuple[str, ...]) -> bytes:
    return digest(("domain", name, *key))


def task_id(name: str, key: tuple[str, ...]) -> bytes:
    return digest(("task", name, *key))


def pointer_id(caller: tuple[str, ...], record_id: bytes) -> bytes:
    """Return a place among the caller's records, for a row that leads to ``record_id``."""
    return caller_prefix(caller) + digest(("pointer", record_id))[CALLER_BYTES:]


def derived_key(record_id: bytes, name: str) -> str:
    # Shaped as a version 4 UUID, the one format that nearly every provider accepts.
    return str(UUID(bytes=digest(("derived", record_id, name))[:16], version=4))
