"""Wire contracts as values. Derive your own with ``dataclasses.replace``."""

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
    """The key is sent in a request header."""

    name: str = "Idempotency-Key"
    #: Whether ``"abc"``, a structured-field string, is the same key as ``abc``.
    quoted: bool = False

    @cached_property
    def source(self) -> str:
        return f"header:{self.name.lower()}"

    def __str__(self) -> str:
        return f"the {self.name} header"


@dataclass(frozen=True)
class BodyField:
    """The key is a top-level member of the JSON body: a string or an integer."""

    name: str

    @cached_property
    def source(self) -> str:
        return f"field:{self.name}"

    def __str__(self) -> str:
        return f"the {self.name} field of the JSON body"


@dataclass(frozen=True)
class FormField:
    """The key is a field of a URL-encoded or multipart form, whose CSRF token is not compared."""

    name: str = "idempotency_key"

    @cached_property
    def source(self) -> str:
        return f"form:{self.name}"

    def __str__(self) -> str:
        return f"the {self.name} field of the form"


class Problem(NamedTuple):
    """The HTTP status and the machine-readable code of one error."""

    status: int
    code: str


@dataclass(frozen=True, kw_only=True)
class Policy:
    """Everything that differs between contracts. The defaults follow the IETF draft."""

    name: str

    key: Header | BodyField | FormField = field(default=Header(quoted=True))
    #: A regular expression that the whole key must match, and the same in words.
    key_pattern: str = r"[ -~]{1,255}"
    key_format: str = "1 to 255 printable ASCII characters"
    required: bool = True
    #: Whether a route with ``required=False`` ignores a key that is sent anyway.
    ignores_optional_key: bool = False
    #: Whether the caller is the browser, known by our cookie, and not what ``scope`` returns.
    caller_is_browser: bool = False
    #: Whether another request under a known key is a new operation, and not a mismatch.
    changed_request_is_new: bool = False
    #: The policy for a form that lacks this one's header. Its errors are also the ones that a
    #: request for HTML gets, and this policy's are for any other, wherever the key was.
    for_forms: "Policy | None" = None

    #: The 4xx statuses that count as outcomes, and so are stored and replayed.
    stored_refusals: frozenset[int] = frozenset()
    #: A member that is set to ``true`` in the JSON object of a replay.
    replay_field: str | None = None
    wait: timedelta = timedelta(0)
    #: For how long a browser that has received a redirect gets it again, and not ``already_sent``.
    #: With ``None``, a redirect is replayed like any other answer.
    resend_window: timedelta | None = None

    #: How long an outcome is kept. ``None`` keeps it for ever.
    retention: timedelta | None = timedelta(hours=24)
    retention_floor: timedelta = timedelta(0)
    #: Whether ``IDEMPOTENCY_KEY_RETENTION_DAYS`` applies.
    follows_retention_setting: bool = True
    #: Whether ``IDEMPOTENCY_REPLAY_ENABLED`` applies.
    follows_replay_switch: bool = True

    error_format: ErrorFormat = field(default=PROBLEM_JSON, hash=False, repr=False)
    #: The URI of an error's documentation, in which ``{code}`` stands for its code.
    problem_type: str = _DRAFT + "?code={code}#section-2.7"
    #: The ``WWW-Authenticate`` header of a 401.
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
        """Build the error that this policy gives for ``reason``."""
        status, code = getattr(self, reason)
        facts["problem_type"] = self.problem_type.replace("{code}", quote(code, safe=""))
        facts["challenge"] = self.challenge
        return IdempotencyError(reason, status, code, detail, self.error_format, **facts)


DEFAULT = Policy(name="DEFAULT")

OPERATOR = Policy(
    name="OPERATOR",
    key=Header(),
    key_pattern=r"[A-Za-z0-9_-]{16,64}",
    key_format="a UUID, or 16 to 64 letters, digits, underscores and hyphens",
    retention=timedelta(days=30),
    retention_floor=timedelta(days=30),
    malformed=DEFAULT.missing,
)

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

HEADER_OR_FORM = Policy(name="HEADER_OR_FORM", for_forms=FORM)

BUILT_IN = {
    policy.name: policy
    for policy in (DEFAULT, OPERATOR, TANITAR, WALLET, STRIPE, FORM, HEADER_OR_FORM)
}
