"""Handles a form that its view shows again, as it does with errors.

Such a form keeps its key, so that correcting it twice, by way of Back, is one operation. But a page
with status 200 is stored, and the same values under the same key would get that page for ever,
even once the item is back in stock. So the form also lists the receipts of the pages that it has
been shown on. A form that lists a stored answer was sent from that answer, and is a new try. A
double-click or a reload cannot list the answer that it is about to get.
"""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from flask import Request
from msgspec.structs import replace

from ..lifecycle.attempt import Attempt
from ..lifecycle.runtime import Runtime
from ..policies import FormField, Policy
from ..storage.identity import digest
from ..storage.records import Finding, Operation
from ..wire import forms
from ..wire.body import Body
from ..wire.receipts import new_receipt
from .admission import KEY_PREFIX_BYTES
from .duplicates import stored_response

Found = TypeVar("Found", Finding, Finding | None)


def keeps_key(policy: Policy) -> bool:
    """Tell whether a corrected form may have the old key, and would not be a mismatch."""
    return policy.changed_request_is_new and isinstance(policy.key, FormField)


def offer_key(request: Request, attempt: Attempt) -> None:
    """Let the forms that the view renders reuse the request's key, if it has written nothing."""
    policy, operation = attempt.terms.policy, attempt.operation
    assert operation is not None
    vars(request)[forms.SUBMISSION] = forms.Submission(
        name=policy.key.name,
        key=operation.key,
        shown_on=[*_shown_on(request, attempt.runtime, policy), new_receipt()],
        has_written_nothing=partial(_has_written_nothing, attempt),
    )


def find_try(
    request: Request,
    runtime: Runtime,
    policy: Policy,
    operation: Operation,
    look_up: Callable[[Operation], Found],
) -> tuple[Operation, Found]:
    """Return the operation for this try of the form, and what ``look_up`` finds for it.

    A stored page that the form was sent from belongs to an earlier try, and is skipped.
    """
    finding = look_up(operation)
    while finding and finding.verdict == "done" and keeps_key(policy):
        receipt = stored_response(runtime, operation, finding).receipt
        if receipt not in _shown_on(request, runtime, policy):
            break
        ending = digest(("next try", operation.id))[KEY_PREFIX_BYTES:]
        operation = replace(operation, id=operation.id[:KEY_PREFIX_BYTES] + ending)
        finding = look_up(operation)
    return operation, finding


def _shown_on(request: Request, runtime: Runtime, policy: Policy) -> list[str]:
    return forms.read_shown_on(request, Body.of(request, policy, runtime.settings.max_json_bytes))


def _has_written_nothing(attempt: Attempt) -> bool:
    writes = attempt.writes
    if not attempt.is_on_own_thread():
        return False  # Finding out may use the view's connection.
    return not (writes.find_uncommitted() or writes.are_committed) and attempt.has_left_nothing
