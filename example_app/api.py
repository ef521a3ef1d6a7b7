"""Adapts flask-smorest to this app, and adds the type hints that it lacks."""

import json
from collections.abc import Callable
from typing import Any

import flask_smorest
from flask import Flask, Request
from marshmallow import Schema
from webargs.flaskparser import FlaskParser

from .errors import PROBLEM_JSON, ErrorSchema, Refusal, render_error

View = Callable[..., Any]
Decorator = Callable[[View], View]

SECURITY_SCHEMES = {
    "apiKey": {"type": "http", "scheme": "bearer"},
    "signature": {
        "type": "apiKey",
        "in": "header",
        "name": "X-Signature",
        "description": "The hex HMAC-SHA256 of X-Timestamp, the path and the body, joined by "
        "newlines, under the wallet secret of the operator in X-Operator-Id.",
    },
}


class Parser(FlaskParser):
    def load_json(self, req: Request, schema: Schema) -> Any:
        """Accept a BOM or UTF-16, as Flask does, and say what is wrong with any other body."""
        if not req.is_json:
            raise Refusal(415, "NOT_JSON", "Send `Content-Type: application/json`.")
        try:
            return json.loads(req.get_data())
        except (ValueError, RecursionError) as error:
            raise Refusal(400, "INVALID_JSON", f"The body is not valid JSON: {error}") from error


class Blueprint(flask_smorest.Blueprint):  # type: ignore[misc]
    ARGUMENTS_PARSER = Parser()

    get: Callable[..., Decorator]
    post: Callable[..., Decorator]
    put: Callable[..., Decorator]
    delete: Callable[..., Decorator]
    arguments: Callable[..., Decorator]
    response: Callable[..., Decorator]
    alt_response: Callable[..., Decorator]
    doc: Callable[..., Decorator]


class Api(flask_smorest.Api):  # type: ignore[misc]
    ERROR_SCHEMA = ErrorSchema
    handle_http_exception = staticmethod(render_error)

    def __init__(self, app: Flask) -> None:
        document = {
            "title": "flask_idem example",
            "version": "1",
            "openapi_version": "3.1.0",
            "components": {"securitySchemes": SECURITY_SCHEMES},
            "security": [{"apiKey": []}],
        }
        # The error responses are documented during set-up, under the default content type.
        self.DEFAULT_RESPONSE_CONTENT_TYPE = PROBLEM_JSON
        super().__init__(app, spec_kwargs=document)
        self.DEFAULT_RESPONSE_CONTENT_TYPE = "application/json"
