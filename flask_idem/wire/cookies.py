"""Builds our own cookies, and tells which of a view's stored cookies a replay may set again."""

from typing import Any

from flask import current_app, request
from werkzeug.http import dump_cookie

from ..storage.identity import digest
from ..storage.records import StoredResponse


def own_cookie(name: str, value: str, max_age: int | None = None) -> str:
    """Return a ``Set-Cookie`` value with the same domain and path as the app's session cookie."""
    app, sessions = current_app, current_app.session_interface
    is_embedded = (sessions.get_cookie_samesite(app) or "").title() == "None"
    # Werkzeug accepts ``partitioned`` only from 3.1 on.
    is_partitioned = app.config.get("SESSION_COOKIE_PARTITIONED")
    partitioned: dict[str, Any] = {"partitioned": True} if is_partitioned else {}
    return dump_cookie(
        name,
        value,
        max_age=max_age,
        sync_expires=False,
        domain=sessions.get_cookie_domain(app),
        path=sessions.get_cookie_path(app),
        secure=sessions.get_cookie_secure(app) or request.is_secure,
        httponly=True,
        # Never Strict, under which each link from another site would replace the cookie.
        samesite="None" if is_embedded else "Lax",
        **partitioned,
    )


def hash_request_values(set_cookies: list[str]) -> list[bytes]:
    """For each ``Set-Cookie`` value, hash the value that this request sent for that cookie."""
    names = (cookie.partition("=")[0].strip() for cookie in set_cookies)
    return [digest(request.cookies.getlist(name)) for name in names]


def still_as_found(stored: StoredResponse) -> list[str]:
    """Return the stored cookies whose value in this request is what it was in the first request.

    Any other has been changed since, and a replay must not overwrite the newer value.
    """
    if not stored.found_cookies:
        return stored.cookies  # Formats 1 and 2 have no hashes to compare.
    pairs = zip(
        stored.cookies, stored.found_cookies, hash_request_values(stored.cookies), strict=True
    )
    return [cookie for cookie, then, now in pairs if then == now]
