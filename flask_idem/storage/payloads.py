"""The payload column: a format byte, then MessagePack, encrypted if there are keys."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeVar

from msgspec import msgpack

from ..errors import UsageError

if TYPE_CHECKING:
    from cryptography.fernet import MultiFernet

T = TypeVar("T")

_PLAIN, _ENCRYPTED = b"\x01", b"\x02"


class Payloads:
    def __init__(self, keys: Sequence[str]) -> None:
        self._cipher = _cipher(keys) if keys else None

    def pack(self, record_id: bytes, value: object) -> bytes:
        if self._cipher is None:
            return _PLAIN + msgpack.encode(value)
        # With the id inside, a payload that is copied to another caller's row does not open.
        return _ENCRYPTED + self._cipher.encrypt(record_id + msgpack.encode(value))

    def unpack(self, record_id: bytes, payload: bytes, shape: type[T]) -> T:
        content = payload[1:]
        if payload.startswith(_ENCRYPTED):
            content = self._decrypt(record_id, content)
        elif not payload.startswith(_PLAIN):
            raise UsageError(
                f"Record {record_id.hex()} is in a format that this version of flask_idem"
                " does not know. Upgrade to the version that wrote it."
            )
        return msgpack.decode(content, type=shape)

    def _decrypt(self, record_id: bytes, token: bytes) -> bytes:
        if self._cipher is not None:
            from cryptography.fernet import InvalidToken

            try:
                content = self._cipher.decrypt(token)
            except InvalidToken:
                content = b""
            if content.startswith(record_id):
                return content.removeprefix(record_id)
        raise UsageError(
            f"Record {record_id.hex()} cannot be decrypted, and its request will not run again."
            " Put the key that encrypted it back in IDEMPOTENCY_ENCRYPTION_KEYS."
        )


def _cipher(keys: Sequence[str]) -> "MultiFernet":
    try:
        from cryptography.fernet import Fernet, MultiFernet

        return MultiFernet([Fernet(key) for key in keys])
    except ImportError as error:
        raise UsageError(
            "IDEMPOTENCY_ENCRYPTION_KEYS needs cryptography: install the 'encryption' extra."
        ) from error
    except ValueError:
        raise UsageError(
            "Each of IDEMPOTENCY_ENCRYPTION_KEYS must be a key from"
            " cryptography.fernet.Fernet.generate_key()."
        ) from None
