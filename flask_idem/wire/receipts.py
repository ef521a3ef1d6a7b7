"""Uses receipts to tell a browser that missed a response from one that received it.

A response that changes the browser's state gets a random id, its receipt. The receipt is stored
with the response, and sent with it in a cookie. A request that carries the receipt has received
that response, so its replay must not set the cookies or change the session again. Receipts have a
cookie of their own, because a logout clears the session.
"""

import re
from secrets import token_urlsafe

from flask import has_request_context, request
from msgspec.structs import replace

from ..storage.records import StoredResponse
from .browser import apply_changes
from .cookies import own_cookie, still_as_found
from .responses import without_browser_state

RECEIPTS_COOKIE = "idempotency_receipts"
#: How long after the first answer a replay still sets its cookies and changes its session.
PROMPT_REPLAY_SECONDS = 300

_MAX_RECEIPTS = 16
_RECEIPT = re.compile(r"[A-Za-z0-9_-]{8}")


def new_receipt() -> str:
    return token_urlsafe(6)


def parse_receipts(text: str) -> list[str]:
    """Split a list of receipts, and drop whatever is not one."""
    return list(filter(_RECEIPT.fullmatch, text.split(".")))


def cookie_with(receipt: str) -> str:
    """Return the ``Set-Cookie`` value that adds ``receipt`` to those of this request."""
    latest = [*_receipts_in_request(), receipt][-_MAX_RECEIPTS:]
    return own_cookie(RECEIPTS_COOKIE, ".".join(latest), PROMPT_REPLAY_SECONDS)


def was_missed(stored: StoredResponse, age_ms: int) -> bool:
    """Return whether the response is recent, and this request does not carry its receipt."""
    if age_ms > PROMPT_REPLAY_SECONDS * 1000 or not has_request_context():
        return False
    return stored.receipt is None or stored.receipt not in _receipts_in_request()


def for_replay(stored: StoredResponse, age_ms: int) -> StoredResponse:
    """Prepare a stored response for a replay, according to whether the browser missed it.

    If it did, apply the session changes and keep the cookies that have not changed since. Otherwise
    drop both.
    """
    if not (stored.receipt or stored.cookies or stored.session):
        return stored
    if not was_missed(stored, age_ms):
        return without_browser_state(stored)
    apply_changes(stored.session)
    receipt = [cookie_with(stored.receipt)] if stored.receipt else []
    return replace(stored, cookies=still_as_found(stored) + receipt)


def _receipts_in_request() -> list[str]:
    return parse_receipts(".".join(request.cookies.getlist(RECEIPTS_COOKIE)))
