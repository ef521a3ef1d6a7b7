"""Checks the caller, the key and the body, before anything is written."""

from functools import partial

from flask import Request

from ..config.settings import Settings
from ..config.terms import Terms
from ..policies import FormField, Policy
from ..storage import identity
from ..storage.records import Operation
from ..wire import forms
from ..wire.body import Body
from ..wire.fingerprint import fingerprint, first_fingerprint
from ..wire.keys import may_have_key, read_key
from .routes import describe

#: Where a changed request is a new operation, the ids of one key share this many leading bytes.
KEY_PREFIX_BYTES = 20


def admit(request: Request, terms: Terms, settings: Settings) -> Operation | None:
    """Return the request's operation, or ``None`` if there is no key to store.

    Raise the policy's error if the caller, the key or the body is not acceptable.
    """
    policy, options = terms.policy, terms.options
    # A 401 comes before any error about a required key. An optional key that is absent needs no
    # caller.
    caller = _scope(terms) if terms.required and not policy.caller_is_browser else None
    key = key_of(request, terms, settings)
    if key is None and terms.required:
        raise policy.error("missing", f"Send a key in {policy.key}: {policy.key_format}.")
    if key is None or not terms.stores:
        return None
    caller = caller or (_browser(request, policy) if policy.caller_is_browser else _scope(terms))
    body = Body.of(request, policy, settings.max_json_bytes)
    secret = identity.request_secret(caller, policy.key.source, key)
    ignore = options.get("ignore", ())
    if isinstance(policy.key, FormField):
        ignore = [*ignore, forms.SHOWN_ON, *forms.csrf_fields(request, body)]
    content = fingerprint(request, body, secret, options.get("vary", ()), ignore)
    record_id = identity.request_id(caller, policy.key.source, key)
    if policy.changed_request_is_new:
        record_id = record_id[:KEY_PREFIX_BYTES] + content[KEY_PREFIX_BYTES:]
    return Operation(
        id=record_id,
        secret=secret,
        fingerprint=content,
        owner=identity.random_number(),
        caller=caller,
        key=key,
        route=describe(request),
        may_recover="recover" in options,
        first_fingerprint=partial(first_fingerprint, request, body),
    )


def key_of(request: Request, terms: Terms, settings: Settings) -> str | None:
    """Return the request's key, or ``None`` if it has none or the route reads none."""
    policy = terms.policy
    if not (terms.reads_key and may_have_key(request, policy)):
        return None
    return read_key(request, Body.of(request, policy, settings.max_json_bytes), policy)


def has_caller(request: Request, terms: Terms) -> bool:
    """Tell whether the request has a caller, without reading its body."""
    return bool(forms.browser_of(request) if terms.policy.caller_is_browser else _scope(terms))


def _browser(request: Request, policy: Policy) -> tuple[str, ...]:
    if browser := forms.browser_of(request):
        return (browser,)
    # One caller for all who lack the cookie would let the visitors of a cached page share a login,
    # and a new caller for each request would let a double-click run twice.
    forms.address_to_browser()
    raise policy.error("unauthenticated", f"The {forms.BROWSER_COOKIE} cookie was not sent.")


def _scope(terms: Terms) -> tuple[str, ...]:
    scope = terms.options["scope"]()
    parts = scope if isinstance(scope, tuple) else (scope,)
    if not parts or None in parts or "" in parts:
        raise terms.policy.error("unauthenticated", "Authenticate, then try again.")
    return identity.as_parts(scope, "What scope returns")
