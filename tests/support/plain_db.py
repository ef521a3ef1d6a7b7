"""Provides what `Bank` needs of a `db`, from plain SQLAlchemy alone."""

import inspect

import sqlalchemy as sa
from flask.globals import app_ctx
from sqlalchemy import orm

#: A `scoped_session` is scoped by app context, and the other keeps SQLAlchemy's default.
PLAIN_SESSIONS = ("scoped_session", "sessionmaker")
THREAD_LOCAL = "thread-local"


class Forwarding:
    """Lets a test say `bank.session.add(...)` before there is an app context."""

    def __init__(self, find):
        self._find = find

    def __call__(self):
        return self._find()

    def __getattr__(self, name):
        if inspect.isfunction(getattr(orm.Session, name, None)):
            return lambda *args, **kwargs: getattr(self._find(), name)(*args, **kwargs)
        return getattr(self._find(), name)

    def remove(self):
        """A sessionmaker's session cannot be replaced, so this is the nearest thing."""
        self._find().close()


class PlainDb:
    """An engine, a declarative base and a session factory of the given `kind`."""

    def __init__(self, app, kind, session_options):
        options = app.config.get("SQLALCHEMY_ENGINE_OPTIONS", {})
        url = app.config["SQLALCHEMY_DATABASE_URI"]
        if url == "sqlite://":
            options = options | {
                "poolclass": sa.StaticPool,
                "connect_args": {"check_same_thread": False},
            }
        self.engine = sa.create_engine(url, **options)
        self.engines = {None: self.engine}
        self.Model = orm.declarative_base()
        self.metadata = self.Model.metadata
        self.factory = self.sessionmaker = orm.sessionmaker(self.engine, **(session_options or {}))
        if kind != "sessionmaker":
            scope = None if kind == THREAD_LOCAL else lambda: id(app_ctx._get_current_object())
            self.factory = orm.scoped_session(self.sessionmaker, scope)
            app.teardown_appcontext(lambda _: self.factory.remove())

    def create_all(self):
        self.metadata.create_all(self.engine)

    def drop_all(self):
        self.metadata.drop_all(self.engine)
