"""Builds the console's blueprint: its routes, security headers and error pages."""

from functools import partial

from flask import Blueprint, Response, request
from flask.blueprints import BlueprintSetupState
from sqlalchemy import exc

from ..database.failures import first_line
from ..errors import UsageError
from ..routing.marks import mark_exempt
from ..signals import log
from .access import Authorize, check_access, operator
from .error_page import ErrorPage
from .pages import Operations, Pages
from .rendering import render, style_sheet

_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; form-action 'self'; base-uri 'none';"
        " frame-ancestors 'none'"
    ),
    # With no-referrer, Flask-WTF would refuse every POST over HTTPS.
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}


def build_console(idem: Operations, authorize: Authorize) -> Blueprint:
    """Build the blueprint that ``Idempotency.console`` returns."""
    if not callable(authorize):
        raise UsageError(
            "authorize must be a function that returns the operator's name, or None to refuse."
        )
    console = Blueprint("idempotency_console", __name__, url_prefix="/idempotency")
    # The console needs no keys: each action names a case's revision, so a repeat changes nothing.
    mark_exempt(console)
    console.record(_require_secret_key)
    console.before_request(partial(check_access, authorize))
    console.after_request(_add_headers)
    console.register_error_handler(ErrorPage, _render_error_page)
    console.register_error_handler(UsageError, _render_usage_error)
    console.register_error_handler(exc.DBAPIError, _render_outage)
    console.register_error_handler(exc.TimeoutError, _render_outage)

    pages = Pages(idem)
    console.get("/")(pages.overview)
    console.get("/cases")(pages.cases)
    console.get("/cases/<case_id>")(pages.case)
    console.post("/cases/<case_id>")(pages.resolve)
    console.get("/tasks")(pages.tasks)
    console.get("/search")(pages.search)
    console.post("/search")(pages.look_up)  # A POST keeps the key out of URLs, and so out of logs.
    console.get("/history")(pages.history)
    console.get("/console.css")(style_sheet)
    return console


def _require_secret_key(state: BlueprintSetupState) -> None:
    if not state.app.secret_key:
        raise UsageError(
            "The console keeps its CSRF token in the session. Set SECRET_KEY before you register"
            " its blueprint."
        )


def _add_headers(response: Response) -> Response:
    response.headers.update(_HEADERS)
    return response


def _render_error_page(error_page: ErrorPage) -> Response:
    return render("error_page.html", error_page.status, error_page=error_page)


def _render_usage_error(error: UsageError) -> Response:
    """Log a set-up mistake, and show its message only to an authorized operator."""
    log.error("%s", error)
    advice = str(error) if operator() else "The app's log says why."
    return _render_error_page(ErrorPage(500, "The app is not set up for this", advice))


def _render_outage(error: Exception) -> Response:
    log.warning("The console could not use the database: %s", first_line(error))
    advice = "Reload this page in a moment."
    if request.method == "POST":
        advice += " An action may have been saved all the same, and will not be done twice."
    return _render_error_page(ErrorPage(503, "The database is not available", advice))
