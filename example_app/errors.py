"""Renders the app's own errors in the same RFC 9457 shape as those of flask_idem."""

from flask import Response, jsonify
from marshmallow import Schema, fields
from werkzeug.exceptions import HTTPException

PROBLEM_JSON = "application/problem+json"


class Refusal(HTTPException):
    """An HTTP error with a machine-readable code, on which callers can act."""

    def __init__(self, status: int, error_code: str, detail: str) -> None:
        super().__init__(detail)
        self.code = status
        self.error_code = error_code


class ErrorSchema(Schema):
    type = fields.String()
    status = fields.Integer()
    title = fields.String()
    code = fields.String()
    detail = fields.String()
    retryable = fields.Boolean()
    errors = fields.Dict(metadata={"description": "What is wrong with each field."})


def render_error(error: HTTPException) -> Response:
    problem = {
        "type": "about:blank",
        "status": error.code,
        "title": error.name,
        "code": getattr(error, "error_code", error.name.upper().replace(" ", "_")),
        "detail": error.description,
        "retryable": error.code in (429, 503),
    }
    if invalid := getattr(error, "data", {}).get("messages"):
        problem |= {"code": "INVALID_BODY", "detail": "See errors.", "errors": invalid["json"]}

    response = jsonify(problem)
    response.status_code = error.code or 500
    response.headers.update(error.get_headers())
    response.content_type = PROBLEM_JSON
    return response
