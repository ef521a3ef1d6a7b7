"""Computes and checks the HMAC signature on wallet calls and webhooks."""

import hmac
import time

from flask import Request

MAX_CLOCK_SKEW_SECONDS = 300


def sign(secret: str, timestamp: int, path: str, body: bytes) -> str:
    message = f"{timestamp}\n{path}\n".encode() + body
    return hmac.new(secret.encode(), message, "sha256").hexdigest()


def signed_headers(operator_id: str, secret: str, path: str, body: bytes) -> dict[str, str]:
    now = int(time.time())
    return {
        "Content-Type": "application/json",
        "X-Operator-Id": operator_id,
        "X-Timestamp": str(now),
        "X-Signature": sign(secret, now, path, body),
    }


def is_signed(request: Request, secret: str) -> bool:
    """Return whether the request has a valid signature with a recent timestamp."""
    timestamp = request.headers.get("X-Timestamp", 0, type=int)
    if abs(int(time.time()) - timestamp) > MAX_CLOCK_SKEW_SECONDS:
        return False
    expected = sign(secret, timestamp, request.path, request.get_data())
    return hmac.compare_digest(expected.encode(), request.headers.get("X-Signature", "").encode())
