"""Sends webhooks to the merchant, as tasks that commit with the change which they report."""

from typing import Any
from urllib.parse import unquote, urlsplit
from uuid import UUID

import requests
from flask import current_app, json

from flask_idem import attempt

from .auth import Operator
from .extensions import db, idem
from .signing import signed_headers


def announce(operator_id: UUID, event: str, data: dict[str, Any]) -> None:
    """Queue a webhook, which is sent only if the current transaction commits."""
    if current_app.config["WEBHOOK_URL"]:
        send_webhook.defer(operator_id, event, data)


@idem.task
def send_webhook(operator_id: UUID, event: str, data: dict[str, Any]) -> None:
    url = current_app.config["WEBHOOK_URL"]
    secret = db.session.get_one(Operator, operator_id).wallet_secret
    # A delivery whose answer is lost is made again. The id stays the same, and is signed.
    body = json.dumps({"id": attempt.derived_key("event"), "type": event, "data": data}).encode()
    headers = signed_headers(str(operator_id), secret, unquote(urlsplit(url).path) or "/", body)
    # A redirect would turn the POST into a GET, whose 200 would pass for a delivery.
    response = requests.post(url, body, headers=headers, timeout=20, allow_redirects=False)
    if response.status_code >= 300:
        raise requests.HTTPError(f"The merchant answered {response.status_code}.")
