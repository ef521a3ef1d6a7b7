"""Renders the console's pages.

They have a Jinja environment of their own, so that the app's settings and templates cannot switch
escaping off or replace a page.
"""

import json
import re
from datetime import UTC, datetime

from flask import Response, request, url_for
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from ..storage.tables import REASON_LENGTH
from .access import operator, token_fields

#: Control characters, lone surrogates, and the marks that reorder the text around them.
_UNSHOWABLE = re.compile("[\0-\b\v\f\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_UNITS = (("day", 86400), ("hour", 3600), ("minute", 60))


def render(template: str, status: int = 200, /, **values: object) -> Response:
    page = _environment.get_template(template).render(values, operator=operator())
    return Response(page, status, mimetype="text/html")


def style_sheet() -> Response:
    return Response(_environment.get_template("console.css").render(), mimetype="text/css")


def _escape_invisible(value: object) -> object:
    """Show invisible characters as escapes, so that a caller's text cannot imitate other text."""
    if isinstance(value, Markup):
        return value
    return _UNSHOWABLE.sub(lambda found: f"\\u{ord(found[0]):04x}", str(value))


def _as_json(value: object) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, default=str)
    except TypeError:  # A step's result may be a dict with keys that JSON lacks.
        return repr(value)


def _utc(time: datetime) -> str:
    return f"{time.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _duration(seconds: float) -> str:
    unit, size = next((each for each in _UNITS if seconds >= 2 * each[1]), ("second", 1))
    return _count(max(0, int(seconds // size)), unit)


_environment = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    finalize=_escape_invisible,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_environment.globals.update(
    request=request, url_for=url_for, token_fields=token_fields, reason_length=REASON_LENGTH
)
_environment.filters.update(json=_as_json, utc=_utc, counted=_count, duration=_duration)
