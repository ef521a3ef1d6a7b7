"""Lets a client that has lost a response ask what became of its key."""

from typing import Any

from marshmallow import fields

from .api import Blueprint
from .auth import require_api_key
from .errors import Refusal
from .extensions import idem, per_api_key, per_operator
from .schemas import Schema

blueprint = Blueprint("outcomes", __name__, url_prefix="/operator")
blueprint.before_request(require_api_key)


class OutcomeSchema(Schema):
    state = fields.String(
        metadata={"enum": ["running", "unfinished", "completed", "unknown", "discarded"]}
    )
    route = fields.String(allow_none=True)
    status = fields.Integer(allow_none=True, metadata={"description": "Of the stored answer."})
    result = fields.Raw(
        allow_none=True,
        metadata={"description": "The stored answer, or the payout that we finished unasked."},
    )


@blueprint.get("/requests/<path:key>")
@blueprint.response(200, OutcomeSchema)
def show_outcome(key: str) -> dict[str, Any]:
    """Say what became of one of your idempotency keys.

    A completed request may have been refused, so read its status. A discarded one was dropped
    before it finished. After a 404 the request may still be on its way, or its record may have
    expired, so send it again only with the same key.
    """
    # These are the scopes that the guards use, so a caller finds no keys but its own.
    record = idem.lookup(per_operator(), key) or idem.lookup(per_api_key(), key)
    if record is None:
        raise Refusal(404, "KEY_NOT_FOUND", "Nothing is recorded under this key.")
    if record.response:
        result = record.response.get_json(silent=True)
    else:
        result = next(iter(record.results.values()), None)
    return {"state": record.state, "route": record.route, "status": record.status, "result": result}
