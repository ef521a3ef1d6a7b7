import shutil
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect, sync_playwright

from example_app import create_app, merchant, provider
from example_app.extensions import db, idem
from example_app.loopback import serving
from tests.example.callers import Operator


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not installed")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def make_app(database_url, monkeypatch):
    """Build the example as a deployment does, from environment variables."""
    if database_url.startswith("sqlite"):
        database_url += "?timeout=60"  # Racing writers queue for longer on a busy machine.
    monkeypatch.setenv("IDEMPOTENCY_POLL_SECONDS", "0")  # The tests say when tasks run.
    with ExitStack() as cleanup:

        def make(**environment):
            for name, value in {"DATABASE_URL": database_url, **environment}.items():
                monkeypatch.setenv(name, value)
            app = create_app()
            assert app.test_cli_runner().invoke(args="init-db").exit_code == 0
            with app.app_context():
                cleanup.callback(db.engine.dispose)
            cleanup.callback(idem.close, app)
            return app

        yield make


@pytest.fixture
def app(make_app):
    return make_app()


@pytest.fixture
def operator(app):
    return Operator(app)


@pytest.fixture
def player(operator):
    return operator.add_player(balance=1000)


@pytest.fixture
def provider_app(app, tmp_path):
    """The stand-in provider, serving on loopback, with the example pointed at it."""
    provider_app = provider.create_app(
        SQLALCHEMY_DATABASE_URI=f"sqlite:///{tmp_path}/provider.db", DELAY_SECONDS=0
    )
    with serving(provider_app) as app.config["PROVIDER_URL"]:
        yield provider_app
    provider.idem.close(provider_app)


@pytest.fixture
def transfers(provider_app):
    """A function that lists the amounts that have left the provider."""

    def paid():
        with provider_app.app_context():
            amounts = provider.db.select(provider.Transfer.amount).filter_by(status="paid")
            return provider.db.session.scalars(amounts).all()

    return paid


@pytest.fixture
def merchant_app(app, operator, tmp_path):
    """The stand-in merchant, serving on loopback, with the example's webhooks pointed at it."""
    merchant_app = merchant.create_app(
        SQLALCHEMY_DATABASE_URI=f"sqlite:///{tmp_path}/merchant.db",
        WALLET_SECRET=operator.wallet_secret,
    )
    with serving(merchant_app) as url:
        app.config["WEBHOOK_URL"] = f"{url}/webhooks"
        yield merchant_app
    merchant.idem.close(merchant_app)
