"""Copies the view's response, and builds a replay from the copy."""

from collections.abc import Collection
from contextlib import suppress

from flask import Flask, Response
from msgspec.structs import replace
from werkzeug.datastructures import Headers
from werkzeug.http import parse_list_header
from werkzeug.wrappers import Response as BaseResponse

from ..policies import Policy
from ..storage.records import StoredResponse
from . import exact_json

REPLAY_HEADER = "Idempotent-Replayed"

_HOP_BY_HOP = frozenset(
    {"connection", "keep-alive", "te", "trailer", "trailers", "transfer-encoding", "upgrade"}
)
_CREDENTIALS = frozenset(
    {"authentication-info", "authorization", "set-cookie", "set-cookie2"}
    | {"proxy-authenticate", "proxy-authentication-info", "proxy-authorization"}
)
_NEVER_REPLAYED = _HOP_BY_HOP | _CREDENTIALS | {"content-length", "date"}
_BODY_DIGESTS = frozenset({"content-digest", "content-md5", "digest", "etag", "repr-digest"})


def copy_head(response: BaseResponse) -> StoredResponse:
    """Copy the status, headers and cookies. Leave the body empty, since it may be a stream."""
    headers, cookies = [], []
    left_out: set[str] = set()
    for name, value in response.headers:
        if (lowered := name.lower()) not in _NEVER_REPLAYED:
            headers.append((name, value))
        elif lowered == "set-cookie":
            cookies.append(value)
        elif lowered == "connection":
            left_out |= {*parse_list_header(value.lower())}
    kept = _without(headers, left_out) if left_out else headers
    return StoredResponse(response.status, kept, b"", cookies)


def completed(head: StoredResponse, body: bytes | None) -> StoredResponse:
    """Add the body to a copied head. ``None`` means that the body cannot be stored."""
    return without_body(head) if body is None else replace(head, body=body)


def without_body(stored: StoredResponse) -> StoredResponse:
    """Keep only the status and ``Location``, for a response that cannot be stored whole."""
    location = [("Location", value) for value in _values(stored.headers, "location")]
    return StoredResponse(stored.status, location, None)


def without_header(stored: StoredResponse, name: str) -> StoredResponse:
    return replace(stored, headers=_without(stored.headers, {name}))


def without_browser_state(stored: StoredResponse) -> StoredResponse:
    return replace(stored, cookies=[], found_cookies=[], session=[], receipt=None)


def with_body(stored: StoredResponse, body: bytes) -> StoredResponse:
    return replace(stored, headers=_without(stored.headers, _BODY_DIGESTS), body=body)


class Replay:
    """Builds a response from a stored one, or raises the policy's error if no body was stored."""

    def __init__(self, app: Flask, stored: StoredResponse, policy: Policy) -> None:
        if stored.body is None:
            raise policy.error(
                "not_stored",
                f"This request has already run and was answered with {stored.status}, but the"
                " response could not be stored. Do not send it again.",
                first_status=int(stored.status[:3]),
                location=Headers(stored.headers).get("Location"),
            )
        if policy.replay_field:
            stored = _with_field_set(stored, stored.body, policy.replay_field)
        self._app, self._stored = app, stored
        self.response = self._build()
        self._as_built = self.response.response, list(self.response.headers)

    def _build(self) -> Response:
        stored = self._stored
        cookies = [("Set-Cookie", cookie) for cookie in stored.cookies]
        headers = [*stored.headers, *cookies, (REPLAY_HEADER, "true")]
        response = self._app.response_class(stored.body, stored.status, headers)
        if not _values(headers, "content-type"):
            del response.headers["Content-Type"]
        return response

    def refreshed(self, reworked: Response) -> Response:
        """Return the replay, less what ``after_this_request`` functions did to its body or status.

        The stored response has already been through those functions once. So of their changes to
        ``reworked``, only headers that do not describe the body are kept.
        """
        if (reworked.response, list(reworked.headers)) == self._as_built:
            return reworked
        fresh = self._build()
        for name in dict.fromkeys(reworked.headers.keys()):
            is_about_body = name.lower().startswith("content-") or name.lower() in _BODY_DIGESTS
            values = reworked.headers.getlist(name)
            if not is_about_body and values != fresh.headers.getlist(name):
                fresh.headers.setlist(name, dict.fromkeys(values))
        return fresh


def _with_field_set(stored: StoredResponse, body: bytes, name: str) -> StoredResponse:
    with suppress(ValueError):
        return with_body(stored, exact_json.with_member(body, name, True))
    return stored


def _values(headers: list[tuple[str, str]], name: str) -> list[str]:
    return [value for header, value in headers if header.lower() == name]


def _without(headers: list[tuple[str, str]], names: Collection[str]) -> list[tuple[str, str]]:
    return [header for header in headers if header[0].lower() not in names]
