"""A small payments service whose writes are safe to retry. Try `python -m example_app`."""

import os
from typing import Any

from flask import Flask

from . import cli, consumer, operator_api, outcomes, payouts, playground, shop, tanitar, wallet
from .api import Api
from .extensions import db, idem, limiter


def create_app(**overrides: Any) -> Flask:
    """Build the app. `overrides` replaces settings that come from the environment."""
    app = Flask(__name__)
    app.config.update(settings_from_environment(), **overrides)

    db.init_app(app)
    idem.init_app(app)
    limiter.init_app(app)

    api = Api(app)
    for contract in (operator_api, payouts, outcomes, wallet, tanitar):
        api.register_blueprint(contract.blueprint)
    app.register_blueprint(playground.blueprint)
    app.register_blueprint(shop.blueprint)
    app.register_blueprint(cli.blueprint)
    app.register_blueprint(consumer.blueprint)
    return app


def settings_from_environment() -> dict[str, Any]:
    env = os.environ
    return {
        "SQLALCHEMY_DATABASE_URI": env.get("DATABASE_URL") or "sqlite:///example.db",
        "IDEMPOTENCY_REPLAY_ENABLED": env.get("S2S_IDEMPOTENCY_ENABLED", True),
        **{name: value for name, value in env.items() if name.startswith("IDEMPOTENCY_")},
        "SECRET_KEY": env.get("SECRET_KEY"),
        "PROVIDER_URL": env.get("PROVIDER_URL"),
        "WEBHOOK_URL": env.get("WEBHOOK_URL"),
        "TANITAR_RATE_LIMIT": env.get("TANITAR_RATE_LIMIT", "600 per minute"),
        "RATELIMIT_STORAGE_URI": env.get("RATELIMIT_STORAGE_URI", "memory://"),
        "MAX_CONTENT_LENGTH": 64 * 1024,
        "OPENAPI_URL_PREFIX": "/",
    }
