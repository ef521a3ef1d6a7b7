"""Keeps the fields that ``secrets=`` names out of everything that is stored."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any
from urllib.parse import unquote

from ..errors import UsageError
from ..storage.records import StoredResponse
from . import exact_json
from .paths import Paths
from .responses import with_body, without_browser_state

#: A shorter secret is not searched for elsewhere in the response, where it may occur by chance.
_RECOGNISABLE_LENGTH = 8


def redact(stored: StoredResponse, secrets: Collection[str], results: list[str]) -> StoredResponse:
    """Return a response for storing, with ``null`` in place of each secret field.

    Raise ``UsageError`` if a success lacks one of the fields, or if a secret's value also appears
    in another field, a header or the stored ``results`` of steps and domain keys. If it appears in
    a cookie or the session, the response is stored with no cookies and no session changes.
    """
    if not secrets:
        return stored
    if stored.body is None:
        # With no body the secrets are unknown, so the headers cannot be checked for them.
        return StoredResponse(stored.status, [], None)
    is_success = stored.status < "400"
    try:
        document = exact_json.loads(stored.body)
    except ValueError:
        if is_success:
            raise UsageError(
                "This route declares secrets=, but its response is not JSON, so they cannot be"
                " kept out of the store. Return JSON, and compress it in an after_request hook."
            ) from None
        return stored
    found: dict[str, list[Any]] = {}
    for secret, holder, name in _locate(document, secrets):
        found.setdefault(secret, []).append(holder[name])
        holder[name] = None
    if is_success and (absent := sorted(set(secrets) - set(found))):
        raise UsageError(
            f"The response has no field {absent}, which secrets= names, so the real secret may"
            " have been missed. Correct the name, or return the field as null when there is none."
        )
    if not found:
        return stored
    values = {
        text for text in _scalars_as_text(list(found.values())) if len(text) >= _RECOGNISABLE_LENGTH
    }
    # JSON may spell a character beyond ASCII as itself or as an escape, so search for both.
    values |= {json.dumps(v, ensure_ascii=way)[1:-1] for v in values for way in (True, False)}
    body = exact_json.dumps(document)
    rest = "\0".join([body.decode(), *results, *(value for _, value in stored.headers)])
    if _contains_any(rest + unquote(rest) if "%" in rest else rest, values):
        raise UsageError(
            "A declared secret also appears in a header, another field or the result of a step or"
            " idem.once, where it is stored. Remove it there, or add that field to secrets=."
        )
    browser_state = "\0".join([*stored.cookies, *(c.after or "" for c in stored.session)])
    if _contains_any(browser_state + unquote(browser_state), values):
        stored = without_browser_state(stored)
    return with_body(stored, body)


def refuse_secrets(value: Any, secrets: Collection[str], what: str) -> None:
    """Raise ``UsageError`` if ``value``, which is about to be stored, has a secret field.

    ``what`` describes the value in the message.
    """
    for secret, holder, name in _locate(value, secrets):
        if holder[name] is not None:
            raise UsageError(
                f"{what} is stored, and it holds the secret {secret!r}. Make the secret outside it."
            )


def _locate(node: Any, secrets: Collection[str]) -> list[tuple[str, dict[str, Any], str]]:
    return [(secret, *found) for secret in secrets for found in Paths([secret]).locate(node)]


def _scalars_as_text(node: Any) -> Iterator[str]:
    if isinstance(node, str | int):
        yield str(node)
    elif isinstance(node, list | dict):
        for item in node.values() if isinstance(node, dict) else node:
            yield from _scalars_as_text(item)


def _contains_any(text: str, values: set[str]) -> bool:
    if len(values) <= 100:
        return any(value in text for value in values)
    # With many values, one pass over the text is faster than a search for each.
    size = _RECOGNISABLE_LENGTH
    lengths_by_end = defaultdict(set)
    for value in values:
        lengths_by_end[value[-size:]].add(len(value))
    return any(
        text[end - length : end] in values
        for end in range(size, len(text) + 1)
        for length in lengths_by_end.get(text[end - size : end], ())
    )
