"""Checking the caller, the key and the body, before anything is written."""

from secrets import randbits

from flask import Request

from . import identity
from .options import Route
from .records import Ticket
from .settings import Settings
from .wire.body import Body
from .wire.fingerprint import fingerprint
from .wire.keys import read_key


def admit(request: Request, route: Route, settings: Settings) -> Ticket | None:
    """Raise the policy's error, or return the request's bid. ``None`` means no key to keep."""
    policy = route.policy
    # Under the hooks, scope may be all that authenticates, so it runs with no key too.
    caller = _caller(route) if route.required or not route.decorations else None
    if not route.reads_key:
        return None
    body = Body.of(request, policy, settings.max_json_bytes)
    key = read_key(request, body, policy)
    if key is None and route.required:
        raise policy.error("missing", f"Send a key in {policy.key}: {policy.key_format}.")
    if key is None or not route.stores:
        return None
    caller = caller or _caller(route)
    record_id = identity.request_id(caller, policy.key.source, key)
    return Ticket(record_id, fingerprint(request, body), randbits(63), caller, key)


def _caller(route: Route) -> tuple[str, ...]:
    scope = route.scope()
    parts = scope if isinstance(scope, tuple) else (scope,)
    if not parts or None in parts or "" in parts:
        raise route.policy.error("unauthenticated", "Authenticate, then try again.")
    return identity.as_parts(scope, "What scope returns")
