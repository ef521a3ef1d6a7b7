"""Defines the console's search, which says what became of one caller's key.

A key opens its stored response, so it must stay out of URLs and the logs that hold them. Yet a
browser cannot go back to the result of a POST. So the POST redirects to a URL that holds the search
encrypted, under a secret of the operator's session.
"""

import json
from base64 import urlsafe_b64encode
from itertools import product

from cryptography.fernet import Fernet, InvalidToken
from flask import current_app, redirect, request, url_for
from werkzeug.wrappers import Response

from ..errors import UsageError
from ..lifecycle.runtime import current_runtime
from ..operations import history, keys
from ..operations.arguments import caller_of
from ..storage.identity import digest
from . import inputs
from .access import token
from .findings import findings_for
from .rendering import render

#: Servers refuse a longer URL.
_LONGEST_QUERY = 3000


def look_up() -> Response:
    typed = [request.form.get(field, "").replace("\r\n", "\n") for field in ("caller", "key")]
    query = _cipher().encrypt(json.dumps(typed).encode()).decode()
    if len(query) > _LONGEST_QUERY:
        return _results(*typed)
    return redirect(url_for(".search", q=query), 303)


def search() -> Response:
    if "q" not in request.args:
        return _render("", "")
    try:
        typed = json.loads(_cipher().decrypt(request.args["q"].encode()))
    except InvalidToken:
        return _render("", "", "That search belongs to another session. Type it again.")
    return _results(*typed)


def _cipher() -> Fernet:
    # A cookie is only signed, so the token alone would be no secret from a log of cookies.
    return Fernet(urlsafe_b64encode(digest(("search", str(current_app.secret_key), token()))))


def _results(typed_caller: str, typed_key: str) -> Response:
    """Render what is known under the first spelling for which anything is."""
    try:
        callers = [caller_of(caller) for caller in inputs.callers(typed_caller)]
    except UsageError as error:
        return _render(typed_caller, typed_key, str(error))
    if not (callers and typed_key.strip()):
        return _render(typed_caller, typed_key, "Give both who sent the request and its key.")
    for caller, key in product(callers, inputs.spellings(typed_key)):
        records = keys.find_by_key(current_app, caller, key)
        entries = history.about(current_runtime(), keys.secrets_by_prefix(current_app, caller, key))
        if records or entries:
            break
    else:
        caller, key = callers[0], typed_key
    return _render(
        typed_caller,
        typed_key,
        sender=caller,
        key=key,
        is_exact=(caller, key) == (callers[0], typed_key),
        findings=[findings_for(record.id, record) for record in records],
        entries=entries,
    )


def _render(caller: str, key: str, /, fault: str | None = None, **values: object) -> Response:
    typed = {"caller": caller, "key": key}
    return render("search.html", 400 if fault else 200, typed=typed, fault=fault, **values)
