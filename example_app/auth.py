"""Defines operators, and authenticates them by their API keys."""

import hashlib
import secrets
from typing import NamedTuple
from uuid import UUID

from flask import g, request
from sqlalchemy import ForeignKey, select
from sqlalchemy.orm import Mapped, mapped_column
from werkzeug.datastructures import WWWAuthenticate
from werkzeug.exceptions import Unauthorized

from .database import Id, Model
from .extensions import db


class Operator(Model):
    __tablename__ = "operators"

    id: Mapped[Id]
    name: Mapped[str]
    # Checking an HMAC takes the secret itself, so this one cannot be kept as a hash.
    wallet_secret: Mapped[str] = mapped_column(default=lambda: secrets.token_hex(32))


class ApiKey(Model):
    __tablename__ = "api_keys"

    id: Mapped[Id]
    operator_id: Mapped[UUID] = mapped_column(ForeignKey(Operator.id))
    digest: Mapped[str] = mapped_column(unique=True)


class Credentials(NamedTuple):
    operator_id: str
    api_key: str
    wallet_secret: str


def add_operator(name: str) -> Credentials:
    """Create and commit an operator with a first API key, and return its credentials."""
    operator = Operator(name=name)
    db.session.add(operator)
    db.session.flush()
    _, token = add_api_key(operator.id)
    credentials = Credentials(str(operator.id), token, operator.wallet_secret)
    db.session.commit()
    return credentials


def add_api_key(operator_id: UUID) -> tuple[ApiKey, str]:
    """Return the new row and its token, of which only a hash is kept."""
    token = f"key_{secrets.token_urlsafe(32)}"
    key = ApiKey(operator_id=operator_id, digest=_digest(token))
    db.session.add(key)
    return key, token


def require_api_key() -> None:
    """Refuse the request unless it has a valid API key, and put the caller's ids in `g`."""
    sent = request.authorization
    token = sent.token if sent and sent.type == "bearer" else None
    key = token and db.session.scalar(select(ApiKey).filter_by(digest=_digest(token)))
    if not key:
        raise Unauthorized(
            "Send a valid API key as `Authorization: Bearer <key>`.",
            www_authenticate=WWWAuthenticate("bearer"),
        )
    g.operator_id, g.api_key_id = key.operator_id, key.id


def _digest(token: str) -> str:
    # 256 random bits cannot be guessed, so they need no salt and no slow hash.
    return hashlib.sha256(token.encode()).hexdigest()
