"""Every feature, as a guard, a view and a client that uses it."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from cryptography.fernet import Fernet
from flask.globals import app_ctx
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from sqlalchemy.orm import scoped_session, sessionmaker

from benchmarks import feature_views as views
from benchmarks.client import Browser, Client, KeylessClient, RecoveringClient
from benchmarks.guards import decorator, extension_alone, hook_pair, unprotected
from benchmarks.ledger import caller, create_app, pay, pay_without_commit
from benchmarks.tasks import deferring_guard, pay_and_defer
from flask_idem import Idempotency, idempotent, otel, policies


class Feature(NamedTuple):
    guard: Callable = decorator
    view: Callable = pay
    #: What does the same work with no guard, if `view` cannot.
    bare_view: Callable | None = None
    client: type = Client
    #: What sets the app up in the same way, with no guard.
    bare_guard: Callable = unprotected

    def without_guard(self):
        client = Client if self.client is RecoveringClient else self.client
        return Feature(self.bare_guard, self.bare_view or self.view, client=client)

    def new_client(self, url):
        settings = {"SECRET_KEY": "benchmark", "IDEMPOTENCY_POLL_SECONDS": 0}
        return self.client(create_app(url, self.guard, [self.view], **settings), self.view)


def with_options(**options):
    return partial(decorator, **options)


def encrypted(app, db):
    app.config["IDEMPOTENCY_ENCRYPTION_KEYS"] = [Fernet.generate_key()]
    return decorator(app, db)


def instrumented(app, db):
    decorate = decorator(app, db)
    otel.instrument(app, MeterProvider(metric_readers=[InMemoryMetricReader()]))
    return decorate


def recovering(app, db):
    return decorator(app, db, recover=views.find_payment)


def with_a_paying_task(app, db):
    decorate = decorator(app, db)
    app.tasks = {"pay": app.idem.task(views.charge)}
    return decorate


class PlainSessions:
    """Takes the place of Flask-SQLAlchemy's `db` for the views, with a session for each context."""

    def __init__(self, app, db):
        with app.app_context():
            self.maker = sessionmaker(db.engine)
        self.session = scoped_session(self.maker, lambda: id(app_ctx._get_current_object()))
        app.teardown_appcontext(lambda _: self.session.remove())
        app.extensions["sqlalchemy"] = self


def plain_unprotected(app, db):
    PlainSessions(app, db)
    return unprotected(app, db)


def on_plain_sessions(factory, **options):
    """A feature that gives the extension the "session" or the "maker" of `PlainSessions`."""

    def guard(app, db):
        source = getattr(PlainSessions(app, db), factory)
        app.idem = Idempotency(source, metadata=db.metadata, scope=caller, app=app)
        if options.get("commit"):
            app.extensions["sqlalchemy"] = app.idem  # so that the view uses `idem.session`
        return idempotent(**options)

    view = pay_without_commit if options.get("commit") else pay
    return Feature(guard, view, pay, bare_guard=plain_unprotected)


PLAIN = "`@idempotent`"
SMALL = {
    PLAIN: Feature(),
    "`protect()`": Feature(hook_pair),
    "`protect()` beneath three decorators": Feature(hook_pair, views.pay_beneath_decorators),
    "`protect()` on flask-smorest's MethodView": Feature(hook_pair, views.pay_with_smorest),
    "authentication that reads first": Feature(hook_pair, views.pay_when_authenticated),
    **{
        f"`policy={name}`": Feature(with_options(policy=getattr(policies, name)))
        for name in ("OPERATOR", "TANITAR", "WALLET", "STRIPE")
    },
    "`policy=FORM`, with a flash": Feature(
        with_options(policy=policies.FORM), views.pay_by_form, client=Browser
    ),
    "`required=False`, and no key": Feature(with_options(required=False), client=KeylessClient),
    "`vary=`": Feature(with_options(vary=["X-Caller"])),
    "`ignore=`": Feature(with_options(ignore=["recipient.country"])),
    "`secrets=`": Feature(with_options(secrets=["apiKey"]), views.pay_with_a_secret),
    "`commit=True`": Feature(with_options(commit=True), pay_without_commit, pay),
    "`atomic=True`": Feature(with_options(atomic=True)),
    "`atomic=False`": Feature(with_options(atomic=False)),
    "a `scoped_session`": on_plain_sessions("session"),
    "a `scoped_session`, with `commit=True`": on_plain_sessions("session", commit=True),
    "a `sessionmaker`": on_plain_sessions("maker"),
    "a `sessionmaker`, with `commit=True`": on_plain_sessions("maker", commit=True),
    "`recover=`, with no case": Feature(with_options(recover=views.find_payment)),
    "a retry that `recover` answers": Feature(
        recovering, views.pay_and_fail, pay, client=RecoveringClient
    ),
    "a second commit": Feature(view=views.pay_and_commit_again),
    "a change to `flask.session`": Feature(view=views.pay_and_remember),
    "a stream of 1 KB in 10 chunks": Feature(view=views.answering(1000, chunks=10)),
    "encryption": Feature(encrypted),
    "OpenTelemetry": Feature(instrumented),
    "one `attempt.on_commit`": Feature(decorator, views.pay_with_a_callback, pay),
    "one `attempt.derived_key`": Feature(decorator, views.pay_with_a_derived_key, pay),
    "one `attempt.step`": Feature(decorator, views.pay_in_a_step, pay),
    "one `defer`": Feature(deferring_guard, pay_and_defer, pay),
    "a task that the view calls": Feature(with_a_paying_task, views.pay_in_a_task, pay),
    "`idem.once`, with no HTTP key": Feature(extension_alone, views.paying_once(), pay),
}


def large(size):
    whole = views.answering(size)
    return {
        PLAIN: Feature(),
        "a response": Feature(view=whole),
        "a response, with `atomic=True`": Feature(with_options(atomic=True), whole),
        "a response, with `secrets=`": Feature(with_options(secrets=["apiKey"]), whole),
        "a response, with `policy=WALLET`": Feature(with_options(policy=policies.WALLET), whole),
        "a response, with encryption": Feature(encrypted, whole),
        "a stream in 100 chunks": Feature(view=views.answering(size, chunks=100)),
        "a result of `idem.once`": Feature(extension_alone, views.paying_once(size), pay),
    }


def in_steps(count, size):
    """`count` steps that each return about `size` bytes, against as many plain commits."""
    return Feature(decorator, *(views.in_parts(count, size, run) for run in views.PART_RUNNERS))


STEPS = {
    PLAIN: Feature(),
    "10 steps": in_steps(10, 0),
    "100 steps": in_steps(100, 0),
    "100 steps that each return 10 KB": in_steps(100, 10_000),
}
