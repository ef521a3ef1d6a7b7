"""An app that plays a `PairView`, and keeps account of what the view may count on."""

import uuid
from collections import defaultdict
from contextlib import ExitStack, contextmanager, suppress

import flask_sqlalchemy.session
import sqlalchemy as sa
from flask import g
from sqlalchemy.orm import Session

from flask_idem import UsageError
from tests.fuzz.onlooker import Onlooker
from tests.fuzz.pair_views import MOST_MARKS, Act, Block, Write
from tests.fuzz.views import MODES

#: One statement, so that all three tables are read as of one moment.
COMMITTED = """
    SELECT 'write', amount, '' FROM payment
    UNION ALL SELECT 'ours', 0, route FROM idempotency_records WHERE route LIKE 'mark%'
    UNION ALL SELECT 'ours', 0, name FROM idempotency_tasks
"""


class Abandon(Exception):
    """The view raises this on purpose."""


class Account:
    """What one request has done, as the view itself knows it."""

    def __init__(self):
        #: The marks for which `once` or `defer` was called, or was about to be.
        self.pairs = set()
        #: The marks whose task commits after its write.
        self.late = set()
        #: The pairs of a session that has ended before the transaction that it had joined. Such a
        #: pair stays together, but nothing tells of its loss.
        self.unwatched = set()
        #: By place, the marks that the view has neither committed nor given up.
        self.open = defaultdict(set)
        self.committed = set()
        #: The places whose transaction PostgreSQL has aborted.
        self.aborted = set()
        #: What an onlooker saw just before each commit.
        self.moments = []

    def commit(self, place):
        marks = self.open.pop(place, set())
        # An aborted transaction loses plain writes in silence, with or without the guard.
        self.committed |= marks & self.watched() if place in self.aborted else marks
        self.aborted.discard(place)

    def roll_back(self, place):
        self.open.pop(place, None)
        self.aborted.discard(place)

    def watched(self):
        return self.pairs - self.unwatched

    def kept(self):
        return self.committed.union(*self.open.values())


class PairStage:
    def __init__(self, make_bank, url, sessions):
        is_sqlite = url.startswith("sqlite")
        self.bank = bank = make_bank(
            TESTING=False,
            # On SQLite a second connection fails on the lock of the first, and need not wait.
            SQLALCHEMY_ENGINE_OPTIONS={"connect_args": {"timeout": 0.01}} if is_sqlite else {},
            session_options={"class_": self._routing_session(sessions)},
        )
        self.engines = [bank.engine]
        self.copy = bank.engine.execution_options(logging_token="copy")
        marks = range(1, MOST_MARKS + 1)
        self.tasks = {n: bank.idem.task(lambda: None, name=f"mark {n}") for n in marks}
        bank.db.metadata.create_all(bank.engine)
        #: A test can replace this, to act between two moves.
        self.after_move = lambda: None
        for mode, options in MODES.items():
            bank.route(f"/{mode}", required=False, **options)(self._run_view)
        bank.app.teardown_request(self._tear_down)
        self.connect_onlookers()
        sa.event.listen(bank.engine, "commit", lambda _: self.account.moments.append(self.look()))

    def _routing_session(self, sessions):
        stage, self.view = self, None

        class Routing(flask_sqlalchemy.session.Session if sessions == "db" else Session):
            def get_bind(self, mapper=None, **options):
                bind = super().get_bind(mapper, **options)
                routing = stage.view.routing if stage.view else "nothing"
                is_routed = routing == "everything" or (routing == "payments" and mapper)
                is_free = options.get("bind") is None and isinstance(bind, sa.Engine)
                return stage.copy if is_routed and is_free else bind

        return Routing

    def connect_onlookers(self):
        self.onlooker = Onlooker(self.bank.engine.url)

    def close(self):
        self.onlooker.close()

    def look(self):
        """Return the marks of the committed writes, and those of the domain keys and tasks."""
        rows = self.onlooker.run(COMMITTED)
        writes = {amount for kind, amount, _ in rows if kind == "write"}
        return writes, {int(name.split()[1]) for kind, _, name in rows if kind == "ours"}

    def has_stored_a_success(self):
        return bool(self.onlooker.run("SELECT 1 FROM idempotency_records WHERE status = 201"))

    def reset(self, view):
        """Empty the database, and choose the view and a new key for the request that follows."""
        self.view, self._key = view, str(uuid.uuid4()) if view.keyed else None
        for table in ("records", "reservations", "tasks"):
            self.onlooker.run(f"DELETE FROM idempotency_{table}")
        self.onlooker.run("DELETE FROM payment")
        for path in self.bank.markers():
            path.unlink()

    def send(self):
        self.account = Account()
        with self.bank.post(f"/{self.view.mode}", key=self._key) as response:
            return response.status_code

    def _run_view(self):
        g.places = {"app": self.bank.session(), "second": Session(self.bank.engine)}
        for move in self.view.moves:
            try:
                self._make(move)
            except (Abandon, UsageError, sa.exc.SQLAlchemyError) as error:
                if not self.view.catches:
                    raise
                self._recover(move, error)
            self.after_move()
        if self.view.ending == "raise":
            raise Abandon
        return {}, self.view.ending

    def _recover(self, move, error):
        """Go on as an app would. Only `once` promises to clean up after its own failure."""
        is_once = isinstance(move, Write) and move.pair == "once"
        if is_once and isinstance(error, Abandon | UsageError):
            # A refusal rolls back the other sessions in which the function has left changes.
            self.account.open.clear()
        else:
            for place in ("app", "second"):
                self._make(Act("rollback", place))

    def _tear_down(self, _error):
        if second := g.pop("places", {}).get("second"):
            try:
                with second:
                    if self.view.commits_in_teardown:
                        second.commit()
            except (UsageError, sa.exc.SQLAlchemyError):
                self.account.roll_back("second")  # The app has been told.

    def _make(self, move):
        match move:
            case Write():
                self._write(move)
            case Act("commit", place):
                g.places[place].commit()
                self.account.commit(place)
            case Act("rollback", place):
                g.places[place].rollback()
                self.account.roll_back(place)
            case Act("fail", place):
                self._fail(place)
            case Block("savepoint"):
                self._savepoint(move)
            case Block():
                self._block(move)

    def _connection(self, place):
        """Return the connection on which the place writes its payments."""
        target = g.places[place]
        if isinstance(target, sa.Connection):
            return target
        return target.connection(bind_arguments={"mapper": sa.inspect(self.bank.Payment)})

    def _fail(self, place):
        connection = self._connection(place)
        with suppress(sa.exc.DBAPIError):
            connection.execute(sa.text("SELECT nothing FROM payment"))
        if self.bank.engine.name == "postgresql":
            self.account.aborted.add(place)

    def _savepoint(self, block):
        account, place = self.account, block.place
        before, was_aborted = set(account.open[place]), place in account.aborted
        with suppress(Abandon), g.places[place].begin_nested():
            self._run_body(block)
            return
        account.open[place] = before
        if not was_aborted:
            account.aborted.discard(place)

    def _block(self, block):
        engine = self.copy if block.kind.startswith("copy") else self.bank.engine
        try:
            with suppress(Abandon), ExitStack() as stack:
                opened = Session(engine) if "session" in block.kind else engine.begin()
                g.places["block"] = target = stack.enter_context(opened)
                if block.kind == "session.begin":
                    stack.enter_context(target.begin())
                self._run_body(block)
                if "begin" not in block.kind:
                    target.commit()
                stack.close()
                self.account.commit("block")
        finally:
            self.account.roll_back("block")

    def _run_body(self, block):
        for move in block.moves:
            self._make(move)
        if not block.commits:
            raise Abandon

    @contextmanager
    def _session(self, place):
        """Give the place's session, or else a session on its connection that then flushes."""
        target = g.places.get(place)
        if isinstance(target, Session):
            yield target
            return
        with Session(self._connection("app" if place == "joined" else place)) as joined:
            yield joined
            joined.commit()  # The transaction is not this session's, so it stays open.

    def _write(self, move):
        n, Payment = move.n, self.bank.Payment

        def write(session):
            if move.how == "statement":
                session.execute(sa.insert(Payment).values(amount=n))
            else:
                session.add(Payment(amount=n))
            if move.how == "flushed":
                session.flush()

        def function(session=None):
            with ExitStack() as stack:
                write(session or stack.enter_context(self._session(move.place)))
            if move.raises:
                raise Abandon

        if move.pair:
            (self.account.late if move.is_late else self.account.pairs).add(n)
        is_joined = not isinstance(g.places.get(move.place), Session)
        if is_joined and move.passes:
            self.account.unwatched.add(n)
        if move.pair == "once" and not move.passes:
            self.bank.idem.once(f"mark {n}", n, function)
        else:
            with self._session(move.place) as session:
                if move.pair == "once":
                    self.bank.idem.once(f"mark {n}", n, lambda: function(session), session=session)
                else:
                    self._write_beside_a_task(move, session, write)
        self.account.open["app" if move.place == "joined" else move.place].add(n)

    def _write_beside_a_task(self, move, session, write):
        task = self.tasks[move.n].using(session=session) if move.passes else self.tasks[move.n]
        try:
            if move.pair == "defer before":
                task.defer()
            write(session)
            if move.pair == "defer after":
                task.defer()
        except Exception:
            # Half of the pair is written, so an app must not go on to commit it in teardown.
            if move.place == "second":
                session.rollback()
            raise
