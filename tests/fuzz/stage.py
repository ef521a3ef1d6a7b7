"""An app that plays any view, with the guard or without it, and notes what happens."""

import uuid
from dataclasses import dataclass, field

import sqlalchemy as sa
from flask import abort, request

from flask_idem import idempotent
from tests.fuzz.moves import BASE, INSERT, MOVES, POSTGRESQL
from tests.fuzz.onlooker import Listener, Onlooker
from tests.fuzz.views import MODES

ROUTINES = {
    "sqlite": [
        "CREATE VIEW inbox AS SELECT 1 AS n",
        f"CREATE TRIGGER route INSTEAD OF INSERT ON inbox BEGIN {INSERT.format('NEW.n')}; END",
    ],
    "postgresql": [
        f"CREATE FUNCTION debit(n int) RETURNS void LANGUAGE sql AS '{INSERT.format('n')}'"
    ],
    "mysql": [
        f"CREATE FUNCTION debit(n int) RETURNS int BEGIN {INSERT.format('n')}; RETURN 1; END",
        f"CREATE PROCEDURE book(n int) {INSERT.format('n')}",
        f"CREATE PROCEDURE book_and_commit(n int) BEGIN {INSERT.format('n')}; COMMIT; END",
    ],
}


@dataclass
class Play:
    """What happened in one request."""

    status: int = 0
    body: bytes = b""
    #: What each move returned, or the type of its error.
    seen: list = field(default_factory=list)
    #: The marks that an onlooker saw after each move.
    shown: list = field(default_factory=list)
    #: The marks that were there in the end.
    marks: list = field(default_factory=list)
    #: How many of a hook's fees were there in the end.
    fees: int = 0
    #: The moves after which there were marks but no record.
    unrecorded: list = field(default_factory=list, compare=False)
    response: object = field(default=None, compare=False, repr=False)


class Stage:
    def __init__(self, make_bank, url, other_url, hook):
        self.hook, self.is_sqlite = hook, url.startswith("sqlite")
        # On SQLite a view's second connection fails on the lock of its first, and need not wait.
        self.engine_options = {"connect_args": {"timeout": 0.01}} if self.is_sqlite else {}
        self.other_engine = sa.create_engine(other_url, **self.engine_options)
        self.bank = bank = make_bank(
            create_tables=False,
            TESTING=False,
            SQLALCHEMY_ENGINE_OPTIONS=self.engine_options,
            SQLALCHEMY_BINDS={"other": {"url": other_url, **self.engine_options}},
        )
        self.session, self.driver = bank.session, bank.engine.driver
        self.engines = [*bank.engines.values()]
        self.engines.append(self.other_engine)
        #: A test can replace this, to act between two moves.
        self.after_move = lambda: None
        self._create_tables()
        self._add_routes()
        hook(self)
        self.connect_onlookers()

    def _create_tables(self):
        db = self.bank.db

        class Account(db.Model):
            id = db.Column(db.Integer, primary_key=True)
            balance = db.Column(db.Numeric(16, 2), nullable=False)

        class Entry(db.Model):
            id = db.Column(db.Integer, primary_key=True)
            amount = db.Column(db.Integer, nullable=False)

        class BoundEntry(db.Model):
            __bind_key__, __tablename__ = "other", "entry"
            id = db.Column(db.Integer, primary_key=True)
            amount = db.Column(db.Integer, nullable=False)

        self.Account, self.Entry, self.BoundEntry = Account, Entry, BoundEntry
        with self.bank.app.app_context():
            db.create_all()
        for statement in ROUTINES[self.bank.engine.name]:
            self.bank.sql(statement)
        self.bank.sql("INSERT INTO account (id, balance) VALUES (1, 0), (2, 0), (3, 0)")

    def _add_routes(self):
        for mode, options in MODES.items():
            self.bank.route(f"/{mode}", **options)(self._run_view)
        self.bank.plain_route("/plain")(self._run_unprotected)

        @self.bank.plain_route("/inner")
        @idempotent
        def inner():
            self.commit_entry(request.json)
            return {}, 201

    def commit_entry(self, n):
        self.session.add(self.Entry(amount=n))
        self.session.commit()

    def shared_account(self):
        return self.session.get(self.Account, 1)

    def connect_onlookers(self):
        self.onlooker = Onlooker(self.bank.engine.url)
        self.other_onlooker = Onlooker(self.other_engine.url)
        self.listener = Listener(self.bank.engine.url) if self.driver in POSTGRESQL else None

    def close(self):
        self.onlooker.close()
        self.other_onlooker.close()
        if self.listener:
            self.listener.close()
        self.other_engine.dispose()

    def marks(self):
        """Return the mark of every committed write, as often as it was made."""
        marks = self.onlooker.values("SELECT amount FROM payment")
        for onlooker in (self.onlooker, self.other_onlooker):
            marks += onlooker.values("SELECT amount FROM entry")
        for balance in map(int, self.onlooker.values("SELECT balance FROM account")):
            for n in range(balance.bit_length()):
                marks += [n] * (balance // BASE**n % BASE)
        return sorted(marks + (self.listener.marks() if self.listener else []))

    def fees(self):
        (balance,) = self.onlooker.values("SELECT balance FROM account WHERE id = 1")
        return round(balance * 100) % 100

    def has_record(self):
        routes = self.onlooker.values("SELECT route FROM idempotency_records")
        routes += [path.read_bytes().decode(errors="replace") for path in self.bank.markers()]
        return any(self.view.mode in route for route in routes)

    def reset(self, view):
        """Empty the databases, and choose the view and a new key for the requests that follow."""
        self.view, self._key = view, str(uuid.uuid4())
        self.onlooker.run("DELETE FROM idempotency_records")
        self.onlooker.run("DELETE FROM idempotency_reservations")
        for path in self.bank.markers():
            path.unlink()
        if self.listener:
            self.listener.reset()
        self.onlooker.run("DELETE FROM payment")
        self.onlooker.run("UPDATE account SET balance = 0")
        for onlooker in (self.onlooker, self.other_onlooker):
            onlooker.run("DELETE FROM entry")

    def send(self, *, guarded=True):
        self._play = play = Play()
        path = f"/{self.view.mode}" if guarded else "/plain"
        with self.bank.post(path, key=self._key) as response:
            play.response, play.status, play.body = response, response.status_code, response.data
        play.marks = self.marks()
        play.fees = self.fees()
        return play

    def play(self, view, *, guarded=True):
        self.reset(view)
        return self.send(guarded=guarded)

    def _run_view(self):
        play = self._play
        for n, name in enumerate(self.view.moves, 1):
            try:
                play.seen.append(MOVES[name].run(self, n))
            except Exception as error:
                play.seen.append(type(error).__name__)
                self.session.rollback()
            self.after_move()
            play.shown.append(self.marks())
            if play.shown[-1] and not self.has_record():
                play.unrecorded.append(name)
        match self.view.ending:
            case "raise":
                raise LookupError
            case "abort 404":
                abort(404)
        return {"seen": play.seen}, self.view.ending

    def _run_unprotected(self):
        """Run the view, and end its transaction as commit=True would if that is its mode."""
        if self.view.mode != "commit":
            return self._run_view()
        try:
            answer = self._run_view()
            if self.view.succeeds:
                self.session.commit()
            return answer
        finally:
            self.session.rollback()
