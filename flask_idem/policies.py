"""Defines ``Policy``, an API's contract with its clients, and the built-in policies.

Policies are frozen dataclasses. Derive your own with ``dataclasses.replace``::

    PARTNER = replace(DEFAULT, name="PARTNER", key=Header("X-Request-Id"))
"""

import re
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cached_property
from typing import Any, NamedTuple
from urllib.parse import quote

from .errors import (
    HTML_PAGE,
    PROBLEM_JSON,
    STRIPE_JSON,
    ErrorFormat,
    IdempotencyError,
    Reason,
    UsageError,
)

__all__ = [
    "DEFAULT",
    "FORM",
    "HEADER_OR_FORM",
    "OPERATOR",
    "STRIPE",
    "TANITAR",
    "WALLET",
    "BodyField",
    "ErrorFormat",
    "FormField",
    "Header",
    "Policy",
    "Problem",
]

_DRAFT = "https://datatracker.ietf.org/doc/html/draft-ietf-httpapi-idempotency-key-header-07"


@dataclass(frozen=True)
class Header:
    """Says that the key is sent in a request header.

    :param name: The header's name.
    :param quoted: Whether the key may be sent as a structured-field string, so that ``"abc"`` is
        the same key as ``abc``.
    """

    name: str = "Idempotency-Key"
    quoted: bool = False

    @cached_property
    def source(self) -> str:
        """The key's place in the request, as it is hashed into a record's id."""
        return f"header:{self.name.lower()}"

    def __str__(self) -> str:
        return f"the {self.name} header"


@dataclass(frozen=True)
class BodyField:
    """Says that the key is a member of the JSON body, as a string or an integer.

    :param name: A top-level member's name, or a path with dots as for ``ignore=``.
    """

    name: str

    @cached_property
    def source(self) -> str:
        """The key's place in the request, as it is hashed into a record's id."""
        return f"field:{self.name}"

    def __str__(self) -> str:
        return f"the {self.name} field of the JSON body"


@dataclass(frozen=True)
class FormField:
    """Says that the key is a field of a URL-encoded or multipart form.

    The form's CSRF token is left out when a retry is compared with the first request.

    :param name: The field's name.
    """

    name: str = "idempotency_key"

    @cached_property
    def source(self) -> str:
        """The key's place in the request, as it is hashed into a record's id."""
        return f"form:{self.name}"

    def __str__(self) -> str:
        return f"the {self.name} field of the form"


class Problem(NamedTuple):
    """Gives the status and the code of one of a policy's errors.

    :param status: The HTTP status.
    :param code: The machine-readable code that is sent in the body.
    """

    status: int
    code: str


@dataclass(frozen=True, kw_only=True)
class Policy:
    """Says where the key comes from, what each error looks like and how long outcomes are kept.

    The defaults follow the IETF's Idempotency-Key draft.

    :param name: The name that ``flask idem routes`` and the metrics show.
    :param key: Where the key is sent. This is part of a record's id, so changing it forgets all
        earlier keys.
    :param key_pattern: A regular expression that the whole key must match.
    :param key_format: The same rule in words, for error messages and OpenAPI documents.
    :param required: Whether a request must have a key.
    :param ignores_optional_key: Whether a route with ``required=False`` ignores a key that is sent
        anyway.
    :param caller_is_browser: Whether the caller is identified by our browser cookie, in place of
        ``scope``.
    :param changed_request_is_new: Whether a different request with a known key is a new operation,
        in place of the ``reused`` error.
    :param for_forms: The policy for a form that lacks this policy's header. Wherever its key was, a
        request that asks for HTML gets that policy's error format, and any other gets this one's.
    :param stored_refusals: The 4xx statuses that are stored and replayed even if the view wrote
        nothing.
    :param replay_field: A member that is set to ``true`` in the JSON object of a replay.
    :param wait: How long a duplicate waits for the first request to finish.
    :param resend_window: How long a browser that has received a redirect gets it again, before it
        gets ``already_sent``. With ``None``, a redirect is replayed like any other response.
    :param retention: How long an outcome is kept. ``None`` keeps it for ever.
    :param retention_floor: The shortest retention. A shorter option or setting is raised to it.
    :param follows_retention_setting: Whether ``IDEMPOTENCY_KEY_RETENTION_DAYS`` applies.
    :param follows_replay_switch: Whether ``IDEMPOTENCY_REPLAY_ENABLED`` applies.
    :param error_format: How errors are written in a response.
    :param problem_type: The URI of an error's documentation, where ``{code}`` stands for its code.
    :param challenge: The ``WWW-Authenticate`` header of a 401.
    :param unauthenticated: The error for a request with no caller.
    :param missing: The error for a request that lacks a required key.
    :param malformed: The error for a key that is not well formed.
    :param bad_body: The error for a body that ends early or is nested too deeply.
    :param body_too_large: The error for a body that is over a size limit.
    :param in_progress: The error for a duplicate of a request that is still running.
    :param reused: The error for a known key with a different request.
    :param unavailable: The error for a database that cannot be used at the moment.
    :param outcome_unknown: The error for a key whose outcome is an open recovery case.
    :param not_stored: The error for a request that has run, but has no stored response.
    :param already_sent: The error for a form that is sent again after ``resend_window``.
    """

    name: str

    key: Header | BodyField | FormField = field(default=Header(quoted=True))
    key_pattern: str = r"[ -~]{1,255}"
    key_format: str = "1 to 255 printable ASCII characters"
    required: bool = True
    ignores_optional_key: bool = False
    caller_is_browser: bool = False
    changed_request_is_new: bool = False
    for_forms: "Policy | None" = None

    stored_refusals: frozenset[int] = frozenset()
    replay_field: str | None = None
    wait: timedelta = timedelta(0)
    resend_window: timedelta | None = None

    retention: timedelta | None = timedelta(hours=24)
    retention_floor: timedelta = timedelta(0)
    follows_retention_setting: bool = True
    follows_replay_switch: bool = True

    error_format: ErrorFormat = field(default=PROBLEM_JSON, hash=False, repr=False)
    problem_type: str = _DRAFT + "?code={code}#section-2.7"
    challenge: str = "Bearer"
    unauthenticated: Problem = Problem(401, "IDEMPOTENCY_CALLER_UNKNOWN")
    missing: Problem = Problem(400, "IDEMPOTENCY_KEY_REQUIRED")
    malformed: Problem = Problem(400, "IDEMPOTENCY_KEY_INVALID")
    bad_body: Problem = Problem(400, "IDEMPOTENCY_BODY_INVALID")
    body_too_large: Problem = Problem(413, "IDEMPOTENCY_BODY_TOO_LARGE")
    in_progress: Problem = Problem(409, "IDEMPOTENCY_KEY_IN_PROGRESS")
    reused: Problem = Problem(422, "IDEMPOTENCY_KEY_REUSED")
    unavailable: Problem = Problem(503, "IDEMPOTENCY_STORE_UNAVAILABLE")
    outcome_unknown: Problem = Problem(409, "IDEMPOTENCY_OUTCOME_UNKNOWN")
    not_stored: Problem = Problem(410, "IDEMPOTENCY_RESPONSE_NOT_STORED")
    already_sent: Problem = Problem(409, "IDEMPOTENCY_ALREADY_SENT")

    def __post_init__(self) -> None:
        try:
            re.compile(self.key_pattern)
        except re.error as error:
            raise UsageError(f"key_pattern is not a regular expression: {error}.") from error
        if self.for_forms and not (
            isinstance(self.key, Header) and isinstance(self.for_forms.key, FormField)
        ):
            raise UsageError("for_forms adds a policy with a FormField to one with a Header.")
        if not all(400 <= status < 500 for status in self.stored_refusals):
            raise UsageError("stored_refusals takes only statuses from 400 to 499.")
        if self.retention is not None and self.retention <= timedelta(0):
            raise UsageError("A policy's retention is a positive timedelta, or None for ever.")
        if not re.fullmatch(r"[!-~]+", self.problem_type):
            raise UsageError("problem_type is a URI, such as 'https://example.com/errors#{code}'.")
        if not re.fullmatch(r"[!-~][ -~]*", self.challenge):
            raise UsageError("challenge is one line of ASCII, such as 'Basic realm=\"api\"'.")

    def error(self, reason: Reason, detail: str, **facts: Any) -> IdempotencyError:
        """Build one of this policy's errors.

        :param reason: The name of a ``Problem`` field, such as ``"reused"``.
        :param detail: An explanation for the client's developer.
        :param facts: ``first_status`` and ``location``, as ``IdempotencyError`` takes them.
        """
        status, code = getattr(self, reason)
        facts["problem_type"] = self.problem_type.replace("{code}", quote(code, safe=""))
        facts["challenge"] = self.challenge
        return IdempotencyError(reason, status, code, detail, self.error_format, **facts)


#: Follows the IETF draft, except that a failure which wrote nothing is not stored.
DEFAULT = Policy(name="DEFAULT")

#: For a server-to-server operator API.
OPERATOR = Policy(
    name="OPERATOR",
    key=Header(),
    key_pattern=r"[A-Za-z0-9_-]{16,64}",
    key_format="a UUID, or 16 to 64 letters, digits, underscores and hyphens",
    retention=timedelta(days=30),
    retention_floor=timedelta(days=30),
    malformed=DEFAULT.missing,
)

#: For the Tanitar rewards API.
TANITAR = Policy(
    name="TANITAR",
    key=Header(),
    key_pattern=r"[A-Za-z0-9._:-]{1,256}",
    key_format="1 to 256 letters, digits, dots, underscores, colons and hyphens",
    ignores_optional_key=True,
    follows_retention_setting=False,
    follows_replay_switch=False,
    missing=Problem(400, "ACCESS_IDEMPOTENCY_REQUIRED"),
    malformed=Problem(400, "ACCESS_IDEMPOTENCY_INVALID"),
    in_progress=Problem(409, "ACCESS_IDEMPOTENCY_IN_PROGRESS"),
    reused=Problem(409, "ACCESS_REPLAYED"),
    unavailable=Problem(503, "ACCESS_STATE_UNAVAILABLE"),
)

#: For a player account system that a game platform calls.
WALLET = Policy(
    name="WALLET",
    key=BodyField("operationId"),
    key_pattern=r"[\s\S]{1,256}",
    key_format="a string of 1 to 256 characters, or an integer",
    stored_refusals=frozenset(range(400, 500)) - {401, 403, 408, 429},
    replay_field="alreadyProcessed",
    wait=timedelta(seconds=5),
    retention=None,
    follows_retention_setting=False,
    follows_replay_switch=False,
    # The platform gives up on a 409, so a duplicate that is merely early must not get one.
    in_progress=Problem(503, "IDEMPOTENCY_KEY_IN_PROGRESS"),
    reused=Problem(409, "IDEMPOTENCY_CONFLICT"),
)

#: Lets Stripe's client libraries work against the API.
STRIPE = Policy(
    name="STRIPE",
    key=Header(),
    key_pattern=r".{1,255}",
    key_format="1 to 255 characters",
    required=False,
    error_format=STRIPE_JSON,
    malformed=Problem(400, "idempotency_key_invalid"),
    in_progress=Problem(409, "idempotency_key_in_use"),
    reused=Problem(400, "idempotency_key_reused"),
    unavailable=Problem(503, "idempotency_store_unavailable"),
)

#: For server-rendered forms, which send the key in a hidden field.
FORM = Policy(
    name="FORM",
    key=FormField(),
    key_format="1 to 255 printable ASCII characters, as {{ idempotency_field() }} renders",
    # A guest checkout that logs the visitor in would change ``scope`` between two submissions.
    caller_is_browser=True,
    changed_request_is_new=True,
    wait=timedelta(seconds=10),
    # The second click of a double-click can carry the first answer's cookies, and so its receipt.
    resend_window=timedelta(seconds=10),
    error_format=HTML_PAGE,
    unauthenticated=Problem(400, "IDEMPOTENCY_BROWSER_UNKNOWN"),
)

#: For a route that serves both a form and ``fetch``. A retry must send its key in the same place.
HEADER_OR_FORM = Policy(name="HEADER_OR_FORM", for_forms=FORM)

BUILT_IN = {
    policy.name: policy
    for policy in (DEFAULT, OPERATOR, TANITAR, WALLET, STRIPE, FORM, HEADER_OR_FORM)
}
