"""Receipts tell a browser that missed an answer from one that received it.

An answer that acts on the browser has a random id. That id is stored with the answer, and goes out
with it in a cookie. A request that brings the id back has had the answer, so its replay must not
act again. The cookie is apart from the session, since a logout clears that.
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

_KEPT = 16
_RECEIPT = re.compile(r"[A-Za-z0-9_-]{8}")


def new_receipt() -> str:
    return token_urlsafe(6)


def parse_receipts(text: str) -> list[str]:
    """Split a list of receipts, and drop whatever is not one."""
    return list(filter(_RECEIPT.fullmatch, text.split(".")))


def cookie_with(receipt: str) -> str:
    """Return the ``Set-Cookie`` value that adds ``receipt`` to those of this request."""
    latest = [*_carried(), receipt][-_KEPT:]
    return own_cookie(RECEIPTS_COOKIE, ".".join(latest), PROMPT_REPLAY_SECONDS)


def was_missed(stored: StoredResponse, age_ms: int) -> bool:
    """Tell whether the answer is recent, and this request does not carry its receipt."""
    if age_ms > PROMPT_REPLAY_SECONDS * 1000 or not has_request_context():
        return False
    return stored.receipt is None or stored.receipt not in _carried()


def catch_up(stored: StoredResponse, age_ms: int) -> StoredResponse:
    """Make the session changes that the browser has missed, and keep only the cookies it missed."""
    if not (stored.receipt or stored.cookies or stored.session):
        return stored
    if not was_missed(stored, age_ms):
        return without_browser_state(stored)
    apply_changes(stored.session)
    receipt = [cookie_with(stored.receipt)] if stored.receipt else []
    return replace(stored, cookies=still_as_found(stored) + receipt)


def _carried() -> list[str]:
    return parse_receipts(".".join(request.cookies.getlist(RECEIPTS_COOKIE)))
