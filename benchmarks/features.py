"""Every feature, as a guard, a view and a client that uses it."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from cryptography.fernet import Fernet
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

from benchmarks import feature_views as views
from benchmarks.client import Browser, Client, KeylessClient
from benchmarks.guards import decorator, extension_alone, hook_pair, unprotected
from benchmarks.ledger import create_app, pay, pay_without_commit
from benchmarks.tasks import deferring_guard, pay_and_defer
from flask_idem import otel, policies


class Feature(NamedTuple):
    guard: Callable = decorator
    view: Callable = pay
    #: What does the same work with no guard, if `view` cannot.
    bare_view: Callable | None = None
    client: type = Client

    def without_guard(self):
        return Feature(unprotected, self.bare_view or self.view, client=self.client)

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


def with_a_paying_task(app, db):
    decorate = decorator(app, db)
    app.tasks = {"pay": app.idem.task(views.charge)}
    return decorate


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
