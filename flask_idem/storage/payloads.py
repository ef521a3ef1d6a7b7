"""Encodes the payload column: a format byte, then MessagePack, encrypted if the app has keys."""

import os
from collections.abc import Sequence
from typing import Any, TypeVar

from cryptography.fernet import Fernet, InvalidToken, MultiFernet
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from msgspec import msgpack

from ..errors import UsageError
from .records import Case, Record, StoredResponse

T = TypeVar("T")

_PLAIN, _ENCRYPTED = b"\x05", b"\x06"
#: By first byte, whether a payload is encrypted. Each format has two, and these are format 3's.
_IS_ENCRYPTED = {bytes([first]): first % 2 == 0 for first in range(1, _ENCRYPTED[0] + 1)}
_NONCE_BYTES = 12
_OUTCOME: Any = bytes | StoredResponse
_PROGRESS: Any = Case | dict[str, str]


def is_known_format(payload: bytes) -> bool:
    """Tell whether this version can read a payload. A newer version may have written it."""
    return payload[:1] in _IS_ENCRYPTED


def unencrypted(value: object) -> bytes:
    return _PLAIN + msgpack.encode(value)


def seal(secret: bytes, response: StoredResponse) -> bytes:
    """Encrypt a response under its request's secret, so that only the caller's key opens it."""
    nonce = os.urandom(_NONCE_BYTES)
    return nonce + AESGCM(secret).encrypt(nonce, msgpack.encode(response), None)


class Payloads:
    """Packs and unpacks payloads. The first encryption key encrypts, and all of them decrypt."""

    def __init__(self, keys: Sequence[str]) -> None:
        try:
            self._cipher = MultiFernet([Fernet(key) for key in keys]) if keys else None
        except ValueError:
            raise UsageError(
                "Each of IDEMPOTENCY_ENCRYPTION_KEYS must be a key from"
                " cryptography.fernet.Fernet.generate_key()."
            ) from None

    def pack(self, record_id: bytes, value: object) -> bytes:
        if self._cipher is None:
            return unencrypted(value)
        # With the id inside, a payload that is copied to another caller's row does not open.
        return _ENCRYPTED + self._cipher.encrypt(record_id + msgpack.encode(value))

    def unpack(self, record_id: bytes, payload: bytes, shape: type[T]) -> T:
        """Decode a payload as ``shape``. Raise a ``UsageError`` if its format or key is unknown."""
        if not is_known_format(payload):
            raise UsageError(
                f"Record {record_id.hex()} is in a format that this version of flask_idem"
                " does not know. Upgrade to the version that wrote it."
            )
        content = payload[1:]
        if _IS_ENCRYPTED[payload[:1]]:
            content = self._decrypt(record_id, content)
        return msgpack.decode(content, type=shape)

    def response(self, record: Record, secret: bytes | None) -> StoredResponse | None:
        """Return an outcome's response, or ``None`` if it is sealed and there is no ``secret``."""
        content: bytes | StoredResponse = self.unpack(record.id, record.payload, _OUTCOME)
        if isinstance(content, StoredResponse):
            return content
        if secret is None:
            return None
        nonce, sealed = content[:_NONCE_BYTES], content[_NONCE_BYTES:]
        return msgpack.decode(AESGCM(secret).decrypt(nonce, sealed, None), type=StoredResponse)

    def case(self, record: Record) -> Case:
        """Return the progress in a record that has no outcome. Format 1 may hold only the steps."""
        content: Case | dict[str, str] = self.unpack(record.id, record.payload, _PROGRESS)
        return content if isinstance(content, Case) else Case((), None, None, steps=content)

    def _decrypt(self, record_id: bytes, token: bytes) -> bytes:
        try:
            content = self._cipher.decrypt(token) if self._cipher else b""
        except InvalidToken:
            content = b""
        if content.startswith(record_id):
            return content.removeprefix(record_id)
        raise undecryptable(record_id)


def undecryptable(record_id: bytes) -> UsageError:
    return UsageError(
        f"Record {record_id.hex()} cannot be decrypted, and its request will not run again."
        " Put the key that encrypted it back in IDEMPOTENCY_ENCRYPTION_KEYS."
    )
