"""Encrypts the fingerprints in our tables, if the app has encryption keys.

Whoever can guess a record's key could otherwise test guesses of its body against a leaked table.

An encrypted fingerprint is a marker, the id of the encryption key, and the fingerprint's first 16
bytes as one AES block. So it fits the same column, and a process that lacks the key can tell that
from a mismatch. Unlike an HMAC, it can be moved to a new key without the request. It needs no
nonce, since a fingerprint is a digest that already includes its record's key.
"""

from base64 import urlsafe_b64decode
from collections.abc import Sequence

from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from .identity import CALLER_BYTES, digest, redirect_id
from .payloads import undecryptable
from .records import Operation, State

_MARKER = b"idem:aes"
_BLOCK_BYTES = 16


class Fingerprints:
    """Encrypts with the first key, and reads what any of the keys, or none, has encrypted."""

    def __init__(self, keys: Sequence[str]) -> None:
        #: By the marker and key id that lead what it encrypts, the cipher of each key.
        self._ciphers = {
            (_MARKER + digest(("key id", key)))[:_BLOCK_BYTES]: Cipher(
                algorithms.AES(digest(("fingerprints", key))), modes.ECB()
            )
            for key in map(urlsafe_b64decode, keys)
        }
        self._newest = next(iter(self._ciphers), None)

    def encrypt(self, record_id: bytes, fingerprint: bytes, state: str | None = None) -> bytes:
        """Return a fingerprint as it is to be stored. It may be one that is encrypted already."""
        if self._newest is None:
            return fingerprint
        # A record's own id, a pointer's target and an erased record's zeros come from no body.
        if fingerprint == record_id or state == State.POINTER or not any(fingerprint):
            return fingerprint
        return self._encrypt(self._newest, self._decrypt(record_id, fingerprint))

    def is_same(self, record_id: bytes, stored: bytes, fingerprint: bytes) -> bool:
        """Compare a stored fingerprint with a plain one. Raise if its encryption key is not set."""
        return fingerprint.startswith(self._decrypt(record_id, stored))

    def matches(self, operation: Operation, stored: bytes | memoryview) -> bool:
        """Tell whether a stored fingerprint is the operation's, in this format or in format 1."""
        plain = self._decrypt(operation.id, bytes(stored))
        return operation.fingerprint.startswith(plain) or (
            operation.first_fingerprint().startswith(plain)
        )

    def redirect_ids(self, operation: Operation) -> list[bytes]:
        """List the ids that the operation's 307 or 308 may be under. A new one takes the first.

        Such an id is a digest of the fingerprint, so it has to be one of the encrypted fingerprint.
        """
        encrypted = (self._encrypt(header, operation.fingerprint) for header in self._ciphers)
        ids = [encrypted_redirect_id(operation.id, each) for each in encrypted]
        return [*ids, redirect_id(operation.id, operation.fingerprint)]

    def _encrypt(self, header: bytes, plain: bytes) -> bytes:
        return header + self._ciphers[header].encryptor().update(plain[:_BLOCK_BYTES])

    def _decrypt(self, record_id: bytes, stored: bytes) -> bytes:
        """Return as much of the plain fingerprint as is stored."""
        if not stored.startswith(_MARKER):
            return stored
        if (cipher := self._ciphers.get(stored[:_BLOCK_BYTES])) is None:
            raise undecryptable(record_id)
        return cipher.decryptor().update(stored[_BLOCK_BYTES:])


def encrypted_redirect_id(record_id: bytes, encrypted: bytes) -> bytes:
    """Return a redirect's id from what its own row holds, so that it can move to a new key."""
    return redirect_id(record_id[:CALLER_BYTES], encrypted)
