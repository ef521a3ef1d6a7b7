"""Creates the extensions that the blueprints share, and the scopes that identify callers."""

from uuid import UUID

from flask import g
from flask_limiter import Limiter
from flask_sqlalchemy import SQLAlchemy

from flask_idem import Idempotency

from .database import Model


def operator_scope(operator_id: UUID) -> str:
    return f"operator:{operator_id}"


def per_operator() -> str:
    return operator_scope(g.operator_id)


def per_api_key() -> str:
    return f"api-key:{g.api_key_id}"


db = SQLAlchemy(model_class=Model)
# Keys belong to the operator, so a retry still replays after its API key has been replaced.
idem = Idempotency(db, scope=per_operator)
limiter = Limiter(per_api_key, headers_enabled=True)
