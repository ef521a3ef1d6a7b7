"""Other libraries' guards, in the form of `benchmarks.guards`, each set up for its best speed.

idemkit has its WSGI middleware and `PostgresBackend`, with no reset of pooled connections. justonce
has `DjangoStore` on a persistent psycopg 3 connection with prepared statements, since its
`PostgresStore` connects for each operation.
"""

import asyncio
from functools import wraps

import django.conf
import django.db
import sqlalchemy as sa
from flask import request
from idemkit import HttpConfig, WSGIIdempotencyMiddleware
from idemkit.backends.postgres import PostgresBackend, init_pg
from justonce import Idempotent, KeyReuseError, OperationInFlightError, operation_key
from justonce.stores.django_store import DjangoStore

from benchmarks.guards import BASELINE, OURS, unchanged, unprotected
from benchmarks.ledger import caller


def idemkit(app, db, **options):
    async def skip_reset(connection):
        """Spares the statement that asyncpg sends whenever a connection returns to its pool."""

    url = _database_url(app).set(drivername="postgresql").render_as_string(hide_password=False)
    asyncio.run(init_pg(url))
    app.wsgi_app = WSGIIdempotencyMiddleware(
        app.wsgi_app,
        backend=PostgresBackend.from_url(url, min_size=0, command_timeout=None, reset=skip_reset),
        config=HttpConfig(
            scope=lambda incoming: incoming.environ["HTTP_X_CALLER"],
            compat_mode="stripe",  # for the same replay header as the others
            **options,
        ),
    )
    return unchanged


def justonce(app, db, *, retry_on_failure=True, **options):
    engine = Idempotent(_django_store(_database_url(app)), **options)
    app.register_error_handler(OperationInFlightError, lambda error: ({}, 409))
    app.register_error_handler(KeyReuseError, lambda error: ({}, 422))

    def decorate(view):
        @wraps(view)
        def guarded():
            key = operation_key(request.path, caller(), request.headers["Idempotency-Key"])
            result = engine.run(key, view, payload=request.json, retry_on_failure=retry_on_failure)
            body, status = result.value or ({}, 500)  # a stored failure has no value
            return body, status, {} if result.executed else {"Idempotent-Replayed": "true"}

        return guarded

    return decorate


def _django_store(url):
    """Django's settings are global, so a process can use this store on one database only."""
    if not django.conf.settings.configured:
        database = {
            "ENGINE": "django.db.backends.postgresql",
            "NAME": url.database,
            "USER": url.username,
            "HOST": url.host,
            "PORT": url.port,
            "CONN_MAX_AGE": None,
            "OPTIONS": {"server_side_binding": True, "prepare_threshold": 0},
        }
        django.conf.settings.configure(DATABASES={"default": database})
        django.setup()
    store = DjangoStore(create_table=True)
    django.db.connection.close()  # gunicorn's workers must not inherit it
    return store


def _database_url(app):
    return sa.make_url(app.config["SQLALCHEMY_DATABASE_URI"])


CONTENDERS = {BASELINE: unprotected, **OURS, "idemkit": idemkit, "justonce": justonce}
