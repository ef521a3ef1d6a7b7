"""The signature on a wallet call, which both ends compute."""

import hmac


def sign(secret: str, timestamp: int, path: str, body: bytes) -> str:
    message = f"{timestamp}\n{path}\n".encode() + body
    return hmac.new(secret.encode(), message, "sha256").hexdigest()
