"""Any view gives the same answer and the same rows, at the same moments, with the guard as without.

Its retry then changes nothing, and nor would one after a kill between any two of its moves.
"""

import uuid
from contextlib import closing, contextmanager, suppress

import pytest
import sqlalchemy as sa
from flask import abort, after_this_request, request
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support.bank import UNKNOWN, is_replay, problem

INSERT = "INSERT INTO payment (amount) VALUES ({})"


class Moves:
    """What a view can do. `n` is the move's place in the view, and marks the row that it writes."""

    def __init__(self, bank):
        self.bank, self.session, self.Payment = bank, bank.session, bank.Payment

    def add(self, n):
        self.bank.add(n)

    def insert(self, n):
        self.bank.run(f"/* note */ {INSERT.format(n)}")

    def update(self, n):
        self.bank.run(f"UPDATE payment SET amount = amount + {100 * n} WHERE id = -1")

    def update_nothing(self, n):
        self.bank.run("DELETE FROM payment WHERE id = -2")

    def hidden_write(self, n):
        is_sqlite = self.bank.engine.name == "sqlite"
        self.bank.run(f"INSERT INTO inbox VALUES ({n})" if is_sqlite else f"SELECT debit({n})")

    def read(self, n):
        return sorted(self.session.scalars(sa.select(self.Payment.amount)))

    def count(self, n):
        return self.Payment.query.count()

    def flush(self, n):
        self.session.flush()

    def commit(self, n):
        self.session.commit()

    def rollback(self, n):
        self.session.rollback()

    def close(self, n):
        self.session.close()

    def remove(self, n):
        self.session.remove()

    def savepoint(self, n):
        with self.session.begin_nested():
            self.bank.add(n)

    def undone_savepoint(self, n):
        with suppress(LookupError), self.session.begin_nested():
            self.insert(n)
            raise LookupError

    def failed_flush(self, n):
        self.bank.add(None)
        self.session.flush()

    def failed_statement(self, n):
        with suppress(sa.exc.DBAPIError):
            self.bank.run("SELECT nothing FROM payment")

    def raw_cursor(self, n):
        self.session.connection().connection.cursor().execute(INSERT.format(n))

    def raw_commit(self, n):
        self.session.connection().connection.commit()

    def commit_statement(self, n):
        self.bank.run("COMMIT")

    def rollback_statement(self, n):
        self.bank.run("ROLLBACK")

    def begin_statement(self, n):
        self.bank.run("BEGIN")

    def savepoint_statement(self, n):
        self.bank.run("SAVEPOINT mine")

    def release_statement(self, n):
        self.bank.run("RELEASE SAVEPOINT mine")

    def rollback_to_statement(self, n):
        self.bank.run("ROLLBACK TO SAVEPOINT mine")

    def raw_rollback(self, n):
        self.session.connection().connection.rollback()

    def session_autocommits(self, n):
        self.session.connection(execution_options={"isolation_level": "AUTOCOMMIT"})

    def other_session(self, n):
        with self.bank.app.app_context():
            self.bank.pay(n)

    def other_connection(self, n):
        with self.bank.engine.begin() as connection:
            connection.execute(sa.text(INSERT.format(n)))

    def other_reader(self, n):
        with self.bank.engine.begin() as connection:
            return connection.scalar(sa.text("SELECT count(*) FROM payment"))

    def raw_connection(self, n):
        with closing(self.bank.engine.raw_connection()) as raw:
            raw.cursor().execute(INSERT.format(n))
            raw.commit()

    def autocommit(self, n):
        with self.bank.engine.connect() as connection:
            connection.execution_options(isolation_level="AUTOCOMMIT")
            connection.execute(sa.text(INSERT.format(n)))

    def commit_later(self, n):
        after_this_request(lambda response: self.session.commit() or response)


ALL_MOVES = [name for name in vars(Moves) if not name.startswith("_")]
BY_STATEMENT = {name for name in ALL_MOVES if name.endswith("_statement")}
AUTOCOMMITTING = {"autocommit", "session_autocommits"}
#: After these the database cannot always tell us that nothing was left, so the key may be kept.
DOUBTFUL = {"undone_savepoint", "failed_flush", *BY_STATEMENT, *AUTOCOMMITTING}
#: What atomic=True refuses, or answers differently by design.
NOT_ATOMIC = {"other_session", "other_connection", "raw_connection", "other_reader"}
NOT_ATOMIC |= BY_STATEMENT | AUTOCOMMITTING

ENDINGS = [201, 303, 307, 400, "abort 404", 500, "raise"]


def views(moves):
    return st.lists(st.sampled_from([*moves, *["commit", "add"] * 3]), max_size=8)


class Stage:
    def __init__(self, make_bank, database, hook=None, **options):
        # On SQLite a view's second connection fails on the lock of its first, and need not wait.
        patience = {"connect_args": {"timeout": 0.01}} if "sqlite" in database else {}
        self.bank = bank = make_bank(TESTING=False, SQLALCHEMY_ENGINE_OPTIONS=patience)

        self.onlooker = sa.create_engine(bank.engine.url, isolation_level="AUTOCOMMIT")
        for statement in {
            "sqlite": [
                "CREATE VIEW inbox AS SELECT 1 AS n",
                "CREATE TRIGGER route INSTEAD OF INSERT ON inbox"
                f" BEGIN {INSERT.format('NEW.n')}; END",
            ],
            "postgresql": [
                f"CREATE FUNCTION debit(n int) RETURNS void LANGUAGE sql AS '{INSERT.format('n')}'"
            ],
            "mysql": [
                "CREATE FUNCTION debit(n int) RETURNS int"
                f" BEGIN {INSERT.format('n')}; RETURN 1; END"
            ],
        }[bank.engine.name]:
            bank.sql(statement)
        bank.route(**options)(self.view)
        bank.plain_route()(lambda: self.view())
        if hook:
            hook(bank)

    def rows(self):
        with self.onlooker.connect() as connection:
            return sorted(connection.scalars(sa.text("SELECT amount FROM payment")))

    def has_record(self):
        with self.onlooker.connect() as connection:
            return connection.scalar(sa.text("SELECT count(*) FROM idempotency_records"))

    def view(self):
        moves = Moves(self.bank)
        for n, move in enumerate(request.json["moves"], 1):
            try:
                self.seen.append(getattr(moves, move)(n))
            except Exception as error:
                self.seen.append(type(error).__name__)
                self.bank.session.rollback()
            self.shown.append(self.rows())
            if self.shown[-1] != [0] and not self.has_record():
                self.unrecorded.append(move)
        match request.json["ending"]:
            case "raise":
                raise LookupError
            case "abort 404":
                abort(404)
        return {"seen": self.seen}, request.json["ending"]

    def send(self, path, body):
        self.seen, self.shown, self.unrecorded = [], [], []
        return self.bank.post(path, key=self.key, json=body)

    def play(self, path, body):
        """Returns the answer, what the view saw, what an onlooker saw meanwhile, and the rows."""
        self.key = str(uuid.uuid4())
        self.bank.sql("DELETE FROM idempotency_records")
        self.bank.sql("DELETE FROM payment")
        self.bank.sql("INSERT INTO payment (id, amount) VALUES (-1, 0)")
        response = self.send(path, body)
        return (response.status_code, response.data), self.seen, self.shown, self.rows()


@contextmanager
def staged(*arguments, **options):
    stage = Stage(*arguments, **options)
    yield stage
    stage.onlooker.dispose()


@pytest.fixture(params=[12, pytest.param(150, marks=pytest.mark.thorough)])
def examples(request):
    return request.param


def no_hook(bank):
    pass


def commit_after_request(bank):
    bank.app.before_request(lambda: bank.session.get(bank.Payment, -2))
    bank.app.after_request(lambda response: bank.session.commit() or response)


def commit_in_teardown(bank):
    @bank.app.teardown_appcontext
    def commit(error):
        # If this raised, Flask would skip the function that gives the connection back.
        with suppress(sa.exc.SQLAlchemyError):
            return error or bank.session.commit()


@pytest.mark.filterwarnings("ignore::sqlalchemy.exc.SAWarning")
@pytest.mark.parametrize("hook", [no_hook, commit_after_request, commit_in_teardown])
def test_in_the_default_mode(make_bank, database, hook, examples):
    @settings(max_examples=examples)
    @given(views(ALL_MOVES), st.sampled_from(ENDINGS))
    @example(["read", "commit"], 400)
    @example(["update_nothing", "commit"], 400)
    @example(["hidden_write", "commit"], 400)
    @example(["hidden_write"], 500)
    @example(["add", "commit", "hidden_write", "commit_later"], 201)
    @example(["raw_cursor", "raw_commit"], "raise")
    @example(["raw_cursor", "other_connection", "commit_statement"], "abort 404")
    @example(["savepoint"], 500)
    @example(["commit_statement", "insert"], 201)
    @example(["add", "rollback_statement", "hidden_write"], 500)
    @example(["autocommit", "add", "commit"], 307)
    def check(moves, ending):
        body = {"moves": moves, "ending": ending}
        unprotected = stage.play("/plain", body)
        answer, *_, rows = protected = stage.play("/pay", body)
        assert protected == unprotected
        assert not stage.unrecorded, "A kill after these moves would have freed the key."

        runs = stage.bank.runs
        retry = stage.send("/pay", body)
        if rows != [0]:
            assert (stage.bank.runs, stage.rows()) == (runs, rows)
        if stage.bank.runs > runs:
            # A success is no outcome if the hook's commit of its writes has failed.
            assert answer[0] >= 307 or (hook is not no_hook and "failed_statement" in moves)
        elif answer[0] >= 500:
            assert problem(retry) == UNKNOWN
        else:
            assert is_replay(retry)
            assert (retry.status_code, retry.data) == answer
        if rows == [0] and answer[0] >= 307 and not DOUBTFUL.intersection(moves):
            assert stage.bank.runs > runs, "It left nothing, so its key should be free."

    with staged(make_bank, database, hook) as stage:
        check()


@pytest.mark.filterwarnings("ignore::sqlalchemy.exc.SAWarning")
@pytest.mark.parametrize("hook", [no_hook, commit_after_request])
def test_with_atomic_true_the_rows_come_all_at_once_or_not_at_all(
    make_bank, database, hook, examples
):
    # Unprotected, SQLite would really commit a savepoint that opens its transaction.
    opening = ["update_nothing"] if database == "sqlite" else []

    @settings(max_examples=examples // 2)
    @given(views(sorted(set(ALL_MOVES) - NOT_ATOMIC)))
    @example(["add", "commit", "raw_cursor", "rollback", "hidden_write"])
    @example(["add", "commit", "failed_flush", "savepoint", "remove", "add"])
    def check(moves):
        moves = [step for move in moves for step in (*opening * ("savepoint" in move), move)]
        body = {"moves": [*moves, "commit"], "ending": 201}
        answer, seen, _, rows = stage.play("/plain", body)
        nothing = [[0]] * len(body["moves"])
        assert stage.play("/pay", body) == (answer, seen, nothing, rows)
        assert is_replay(stage.send("/pay", body))
        for ending in (500, "raise"):
            assert stage.play("/pay", body | {"ending": ending})[1:] == (seen, nothing, [0])
            assert not stage.has_record()

    with staged(make_bank, database, hook, atomic=True) as stage:
        check()
