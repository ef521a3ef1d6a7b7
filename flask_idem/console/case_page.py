"""Defines the console's page for one case, and settles the case as its forms say."""

from flask import redirect, request, url_for
from werkzeug.wrappers import Response

from ..errors import UsageError
from ..lifecycle.runtime import current_runtime
from ..operations import history, keys, resolution
from ..operations.cases import WAITING
from . import inputs
from .access import operator
from .error_page import BadInput, ErrorPage
from .findings import Findings, findings_for
from .rendering import render


def case(case_id: str) -> Response:
    try:
        return _show(inputs.record_id(case_id))
    except BadInput:  # That page has a form in which to mend the id.
        return redirect(url_for(".history", id=case_id))


def resolve(case_id: str) -> Response:
    case_id, runtime = inputs.record_id(case_id), current_runtime()
    try:
        decision = inputs.decision()
        revision = inputs.required("revision", "Read the case again before you act on it.")
        reason = inputs.required("reason", "Give a reason, for the history.")
        if decision.action == "discard" and _has_work_that_stays(_findings(case_id)):
            inputs.required("confirmed", "Confirm that what the task has done is to stay.")
        audit = history.Audit(runtime, operator(), reason)
        resolution.resolve(runtime, audit, case_id, revision, {}, decision)
    except (BadInput, UsageError) as error:
        refusal = ErrorPage(409, "That was refused", str(error))
        page = error if isinstance(error, BadInput) else refusal
        if request.form.get("revision") == WAITING:
            raise page from None
        return _show(case_id, page)
    # If authorize has left changes in the app's session, resolve has joined that transaction.
    if session := runtime.sessions.existing():
        session.commit()
    return redirect(url_for(".case", case_id=case_id), 303)


def _findings(case_id: str) -> Findings:
    record_id = bytes.fromhex(case_id)
    return findings_for(record_id, keys.find_by_id(current_runtime(), record_id, None))


def _has_work_that_stays(found: Findings) -> bool:
    has_work = found.case and (found.case.steps or found.case.commits)
    return bool(has_work) and not (found.record and found.record.is_undone)


def _show(case_id: str, error_page: ErrorPage | None = None) -> Response:
    """Render a case with its history, and with the reason if an action was refused."""
    found = _findings(case_id)
    entries = history.about(current_runtime(), [bytes.fromhex(case_id)])
    # Refill the form only if the case is unchanged. Otherwise the operator must decide afresh.
    is_current = found.case is not None and found.case.revision == request.form.get("revision")
    return render(
        "case.html",
        error_page.status if error_page else 200 if any(found) or entries else 404,
        case_id=case_id,
        found=found,
        entries=entries,
        error_page=error_page,
        typed=request.form if is_current else {},
        has_work_that_stays=_has_work_that_stays(found),
    )
