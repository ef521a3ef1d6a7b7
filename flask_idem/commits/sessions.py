"""Finds the app's engines and sessions. The rest of the core does not know what the app gave us."""

from contextlib import suppress
from typing import Any

import sqlalchemy as sa
from flask import g, has_app_context
from flask.globals import app_ctx
from sqlalchemy.orm import Session, scoped_session, sessionmaker
from sqlalchemy.pool import PoolProxiedConnection

from ..errors import UsageError
from .confinement import Confinement
from .threads import owning_thread

#: Among an app context's notes, a function to call once it has been torn down.
CLOSE_SESSION = "flask_idem.close_session"

_NOT_A_SOURCE = (
    "The first argument is the app's SQLAlchemy object, from Flask-SQLAlchemy or"
    " Flask-SQLAlchemy-Lite, or its sessionmaker or scoped_session. If it has only an engine, pass"
    " sessionmaker(engine)."
)
_NO_METADATA = (
    "Pass the MetaData that holds the app's models, as in metadata=Model.metadata, so that"
    " create_all() and Alembic see our tables."
)
_NO_ENGINE = (
    "The database that has our tables needs a synchronous engine. Set {}, or"
    ' SQLALCHEMY_ENGINES["default"] for Flask-SQLAlchemy-Lite.'
)
_NO_BIND = (
    "The session factory has no single bind. Call its configure(bind=...) before it is needed, or"
    " pass Idempotency the engine= of the database that has our tables."
)
_REPLACED = (
    "The scoped session has changed during this attempt, so we would commit another than the one"
    " that has its writes. Async code runs on another thread, and a nested app context calls"
    " remove(). Give scoped_session a scopefunc that returns the current app context."
)


def context_notes() -> dict[Any, Any]:
    """Return our place in the app context. It is not in ``g``, which belongs to the app."""
    return app_ctx.__dict__


def current_context_id() -> int:
    """Return an id for the app context, or 0 if there is none. Each has a session of its own."""
    return id(g._get_current_object()) if has_app_context() else 0


class Sessions:
    """Answers which engine and which session are the app's, whatever it has given us.

    ``source`` is a ``sessionmaker``, a ``scoped_session`` or the ``db`` of Flask-SQLAlchemy or of
    Flask-SQLAlchemy-Lite. Nothing is remembered of it, since apps and tests reconfigure it.
    """

    def __init__(self, source: Any, engine: sa.Engine | None, metadata: sa.MetaData | None) -> None:
        self.is_scoped = isinstance(source, scoped_session)
        is_plain = self.is_scoped or isinstance(source, sessionmaker)
        self._source, self._engine, self.db = source, engine, None if is_plain else source
        # Flask-SQLAlchemy's own scoped session has its db as an option, and no bind.
        if "db" in self._options() or not (is_plain or hasattr(type(source), "engines")):
            raise UsageError(_NOT_A_SOURCE)
        if not (engine is None or (is_plain and isinstance(engine, sa.Engine))):
            raise UsageError("engine= takes an Engine, beside a sessionmaker or a scoped_session.")
        self.metadata: sa.MetaData = metadata or getattr(source, "metadata", None)  # type: ignore[assignment]
        if not isinstance(self.metadata, sa.MetaData):
            raise UsageError(_NO_METADATA)
        self.bind_key = self.metadata.info.get("bind_key") if self.db else None
        #: What the app calls its session.
        self.name = (
            "db.session" if self.db else "your scoped session" if self.is_scoped else "idem.session"
        )

    def _options(self) -> dict[str, Any]:
        """Return the options with which a plain factory makes sessions."""
        options = {} if self.db else getattr(self._factory, "kw", {})
        if not options.get("autobegin", True):
            raise UsageError(
                "flask_idem needs sessions that begin by themselves. Remove autobegin=False."
            )
        return options

    @property
    def _factory(self) -> Any:
        return getattr(self._source, "session_factory", self._source)

    def engines(self) -> list[Any]:
        """List the app's engines, of which Flask-SQLAlchemy-Lite's may be async."""
        if self.db:
            return [*self.db.engines.values(), *getattr(self.db, "async_engines", {}).values()]
        options = self._options()
        return list(
            filter(
                None, (self._engine, options.get("bind"), *(options.get("binds") or {}).values())
            )
        )

    def find_main_engine(self) -> sa.Engine | None:
        """Look up the engine that has our tables. A test may have put a connection in its place."""
        if self.db:
            with suppress(KeyError):
                return (self.db.engines[self.bind_key] if self.bind_key else self.db.engine).engine  # type: ignore[no-any-return]
            return None
        binds = {*self.engines()}
        only = binds.pop() if len(binds) == 1 else None
        bind = self._engine or self._options().get("bind") or only
        return bind.engine if bind else None

    def main_engine(self) -> sa.Engine:
        if engine := self.find_main_engine():
            return engine
        setting = (
            f"SQLALCHEMY_BINDS[{self.bind_key!r}]" if self.bind_key else "SQLALCHEMY_DATABASE_URI"
        )
        raise UsageError(_NO_ENGINE.format(setting) if self.db else _NO_BIND)

    @property
    def handle(self) -> Any:
        """The app's own name for its session, which may be a proxy. We keep a sessionmaker's."""
        if self.db or self.is_scoped:
            return self.db.session if self.db else self._source
        notes = context_notes()
        if self not in notes:
            notes[self] = self._source()
            notes[CLOSE_SESSION] = notes[self].close
        return notes[self]

    def current(self) -> Session:
        session = self.handle
        return session if isinstance(session, Session) else session()

    def close_with_context(self) -> None:
        """Have a scoped session removed after the app context, whether or not the app does so."""
        if self.is_scoped:
            context_notes()[CLOSE_SESSION] = self._source.remove

    def chosen(self, given: Any) -> Session:
        """Return the session that was passed as ``session=``, or else the current one."""
        if given is None:
            return self.current()
        if not isinstance(given, Session | scoped_session):
            raise UsageError(f"session= takes a Session, and not {type(given).__name__}.")
        return given if isinstance(given, Session) else given()

    def existing(self) -> Session | None:
        """Return the session if it exists. A replay needs none, so none is created."""
        session = self.handle if self.db or self.is_scoped else context_notes().get(self)
        if session is None or (isinstance(session, scoped_session) and not session.registry.has()):
            return None
        return session if isinstance(session, Session) else session()

    def existing_or_spare(self) -> Session:
        """Return the session, or else one like it. The app may yet make its own, with options."""
        return self.existing() or (self.db.session.session_factory if self.db else self._factory)()

    def in_transaction(self) -> Session | None:
        """Return the session if it exists and has begun a transaction."""
        session = self.existing()
        return session if session is not None and session.in_transaction() else None


class RequestSession:
    """Finds the session of the context in which this was made, even after ``remove()``.

    Its connection to the main database is the request's *main connection*.
    """

    connection: sa.Connection | None = None
    pooled: PoolProxiedConnection | None = None
    known: Session | None = None

    def __init__(self, sessions: Sessions) -> None:
        self.context_id = current_context_id()
        self.sessions = sessions
        self.get = sessions.current
        self._thread = owning_thread() if sessions.is_scoped else None
        #: The objects that a plain scoped session has given the attempt.
        self._used: set[Session] = set()

    def confine(self, what: str) -> Confinement:
        """Begin to follow a piece of work whose writes are to commit with this session."""
        advice = f"Only {self.sessions.name} commits with it. Write through that, or commit them."
        context_id = current_context_id()

        def find_session() -> Session | None:
            # A nested app context has a session of its own, which we do not commit.
            return self.sessions.existing() if context_id == current_context_id() else self.known

        return Confinement(what, advice, find_session)

    def is_this(self, session: Session) -> bool:
        """Tell whether ``session`` is the request's session."""
        if session is not self.known:
            # A thread-local session is not the request's on a thread that has copied its context.
            is_here = self.context_id == current_context_id() and self._thread in (
                None,
                owning_thread(),
            )
            if not is_here or session is not self.sessions.existing():
                return False
            self.known = session
        return True

    def is_shared_with(self, inner: "RequestSession") -> bool:
        """Tell whether a request that this one makes has the same session."""
        is_same_object = (
            self._thread is not None and self.known is not None and inner.is_this(self.known)
        )
        return self.context_id == inner.context_id or is_same_object

    def note_use(self, session: Session | None) -> None:
        if self._thread is not None and session is not None and self.is_this(session):
            self._used.add(session)

    def check_unchanged(self) -> None:
        """Raise if a scoped session no longer gives the object that the attempt first used."""
        if self._used and self._used != {self.sessions.existing()}:
            for session in self._used:
                session.rollback()  # No teardown function would find it.
            raise UsageError(_REPLACED)
