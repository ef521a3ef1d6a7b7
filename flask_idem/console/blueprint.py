"""Builds the console's blueprint: its routes, security headers and error pages."""

from functools import partial

from flask import Blueprint, Response, make_response, request
from flask.blueprints import BlueprintSetupState
from sqlalchemy import exc
from werkzeug.exceptions import HTTPException

from ..database.failures import first_line
from ..errors import UsageError
from ..routing.marks import mark_exempt
from ..signals import log
from . import case_page, inputs, listings, search
from .access import Authorize, check_access, operator, out_of_date
from .error_page import ErrorPage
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


def build_console(authorize: Authorize) -> Blueprint:
    """Build the blueprint that ``Idempotency.console`` returns."""
    if not callable(authorize):
        raise UsageError(
            "authorize must be a function that returns the operator's name, or None to refuse."
        )
    console = Blueprint("idempotency_console", __name__, url_prefix="/idempotency")
    # The console needs no keys: each action names a case's revision, so a repeat changes nothing.
    mark_exempt(console)
    console.record(_require_secret_key)
    console.url_value_preprocessor(lambda *_: inputs.allow_long_forms())  # Before any hook reads.
    console.before_request(partial(check_access, authorize))
    console.after_request(_add_headers)
    console.after_request(_keep_what_was_typed)
    console.register_error_handler(400, _render_refused_form)
    console.register_error_handler(413, _render_refused_form)
    console.register_error_handler(ErrorPage, _render_error_page)
    console.register_error_handler(UsageError, _render_usage_error)
    console.register_error_handler(exc.DBAPIError, _render_outage)
    console.register_error_handler(exc.TimeoutError, _render_outage)

    get = partial(console.get, strict_slashes=False)
    get("/")(listings.overview)
    get("/cases")(listings.cases)
    get("/cases/<case_id>")(case_page.case)
    console.post("/cases/<case_id>")(case_page.resolve)
    get("/tasks")(listings.tasks)
    get("/search")(search.search)
    console.post("/search")(search.look_up)
    get("/history")(listings.history)
    get("/console.css")(style_sheet)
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


def _keep_what_was_typed(response: Response) -> Response:
    """Replace the app's own request to sign in, which would drop the form that was sent."""
    is_refusal = response.status_code in (401, 403)
    if request.method != "POST" or operator() or not (is_refusal or response.location):
        return response
    status, link = response.status_code if is_refusal else 403, response.location
    advice = "Nothing was changed. Sign in as an operator, and open the page again."
    page = _render_error_page(ErrorPage(status, "You may not use this console", advice, link))
    page.headers.setlist("WWW-Authenticate", response.headers.getlist("WWW-Authenticate"))
    return page


def _render_refused_form(error: HTTPException) -> Response:
    """Render what Flask or Flask-WTF has refused before we saw it."""
    if request.method != "POST":
        return make_response(error)
    if error.code == 400:
        return _render_error_page(out_of_date())
    advice = "Nothing was changed. Go back to your text, and shorten it."
    return render("error_page.html", 413, error_page=ErrorPage(413, "That is too long", advice))


def _render_error_page(error_page: ErrorPage) -> Response:
    return render("error_page.html", error_page.status, error_page=error_page, sent=request.form)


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
