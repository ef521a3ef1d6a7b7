"""Serves a page for trying retries by hand. The page is a plain client of the operator API."""

from flask import Blueprint, Response, current_app

blueprint = Blueprint("playground", __name__)


@blueprint.get("/")
def page() -> Response:
    response = current_app.send_static_file("playground.html")
    response.headers["Content-Security-Policy"] = "default-src 'self'; img-src data:"
    return response
