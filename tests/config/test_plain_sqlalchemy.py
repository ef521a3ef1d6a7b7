"""Setting flask_idem up with a `sessionmaker` or a `scoped_session`."""

from contextlib import closing, nullcontext
from types import SimpleNamespace

import pytest
import sqlalchemy as sa
from flask import Flask
from sqlalchemy.orm import declarative_base, scoped_session, sessionmaker

from flask_idem import Idempotency, UsageError, attempt, idempotent
from flask_idem.testing import run_tasks
from tests.support.bank import KEY, is_replay
from tests.support.plain_db import THREAD_LOCAL

pytestmark = pytest.mark.databases("sqlite")


@pytest.fixture
def parts(database_url):
    base, app = declarative_base(), Flask(__name__)
    app.config.update(TESTING=True, IDEMPOTENCY_POLL_SECONDS=0)

    class Payment(base):
        __tablename__ = "payment"
        id = sa.Column(sa.Integer, primary_key=True)

    def set_up(factory, **options):
        idem = Idempotency(factory, metadata=base.metadata, scope=lambda: 1, app=app, **options)
        base.metadata.create_all(engine)
        app.get("/")(lambda: "up")
        app.post("/pay", endpoint="pay")(
            idempotent(commit=True)(lambda: idem.session.add(Payment()) or {})
        )
        return idem

    def pay():
        return app.test_client().post("/pay", headers={"Idempotency-Key": KEY})

    engine = sa.create_engine(database_url)
    yield SimpleNamespace(**locals())
    engine.dispose()


@pytest.mark.parametrize("wrap", [scoped_session, lambda factory: factory])
def test_the_factory_may_be_bound_after_init_app(parts, wrap):
    factory = wrap(sessionmaker())
    idem = parts.set_up(factory)
    assert parts.app.test_client().get("/").text == "up"
    with pytest.raises(UsageError, match=r"configure\(bind=\.\.\.\).*engine="):
        parts.pay()
    idem.close(parts.app)
    factory.configure(bind=parts.engine)
    assert [is_replay(parts.pay()) for _ in range(2)] == [False, True]
    idem.close(parts.app)


@pytest.mark.parametrize("has_several", [False, True])
def test_a_factory_with_binds(parts, has_several):
    other = {sa.Table("log", sa.MetaData()): sa.create_engine("sqlite://")} if has_several else {}
    factory = sessionmaker(binds={parts.base: parts.engine, **other})
    idem = parts.set_up(factory, **{"engine": parts.engine} if has_several else {})
    assert [is_replay(parts.pay()) for _ in range(2)] == [False, True]
    with parts.app.app_context():
        assert idem.once("award", 1, lambda: idem.session.add(parts.Payment())).ran
        idem.session.commit()
        assert idem.session.query(parts.Payment).count() == 2
    idem.close(parts.app)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (lambda engine: {"db": engine}, r"sessionmaker\(engine\)"),
        (lambda engine: {"db": sessionmaker(engine, autobegin=False)}, "autobegin=False"),
        (lambda engine: {"db": sessionmaker(engine), "metadata": None}, "metadata=Model.metadata"),
        (lambda engine: {"db": sessionmaker(), "engine": "sqlite://"}, "engine= takes an Engine"),
    ],
)
def test_a_mistake_says_what_to_pass(parts, arguments, cause):
    with pytest.raises(UsageError, match=cause):
        Idempotency(**{"metadata": parts.base.metadata, "scope": str} | arguments(parts.engine))


@pytest.mark.parametrize("teardown_raises", [False, True])
def test_a_sessionmakers_session_lasts_until_after_the_apps_teardown(make_bank, teardown_raises):
    bank, seen = make_bank(sessions="sessionmaker"), []

    @bank.app.teardown_appcontext
    def look(_error):
        seen.append(bank.idem.session.in_transaction())
        assert not teardown_raises

    with (
        pytest.raises(AssertionError) if teardown_raises else nullcontext(),
        bank.app.app_context(),
    ):
        session = bank.idem.session
        bank.run("SELECT 1")
        assert session is bank.idem.session
    assert (seen, session.in_transaction(), bank.engine.pool.checkedout()) == ([True], False, 0)


def test_each_app_context_has_its_own(make_bank):
    bank = make_bank(sessions="sessionmaker")
    with bank.app.app_context():
        outer = bank.idem.session
        with bank.app.app_context():
            assert bank.idem.session is not outer


@pytest.mark.parametrize("sessions", ["db", "scoped_session"])
def test_idem_session_is_the_apps_own(bank):
    assert bank.idem.session is (bank.db.session if bank.sessions == "db" else bank.db.factory)


@pytest.mark.parametrize("sessions", [THREAD_LOCAL])
class TestAThreadLocalSession:
    @pytest.mark.parametrize("key", [KEY, None])
    @pytest.mark.parametrize("work", ["commit=True", "step", "task"])
    def test_is_refused_once_a_nested_context_has_replaced_it(self, bank, work, key):
        def pay():
            bank.add()
            with bank.app.app_context():
                pass

        call = {"commit=True": pay, "step": lambda: attempt.step("s", pay), "task": bank.task(pay)}
        bank.route(required=False, commit=work == "commit=True")(lambda: call[work]() or {})
        with pytest.raises(UsageError, match="scopefunc"):
            bank.post(key=key)
        assert (bank.amounts(), bank.count("records")) == ([], 0)

    @pytest.mark.parametrize("flushes", [False, True])
    def test_is_refused_in_an_async_view_with_commit_true(self, bank, flushes):
        @bank.app.post("/pay")
        @idempotent(commit=True)
        async def pay():
            bank.add()
            flushes and bank.session.flush()
            return {}

        with pytest.raises(UsageError, match="scopefunc"):
            bank.post()
        assert (bank.amounts(), bank.count("records"), bank.engine.pool.checkedout()) == ([], 0, 0)

    @pytest.mark.parametrize("options", [{}, {"atomic": True}], ids=str)
    def test_serves_an_async_view_that_commits_for_itself(self, bank, options):
        @bank.app.post("/pay")
        @idempotent(**options)
        async def pay():
            with closing(bank.session):
                return bank.pay()

        assert [is_replay(bank.post()) for _ in range(2)] == [False, True]
        assert bank.amounts() == [5]

    def test_keeps_its_held_commits_in_a_nested_context(self, bank):
        @bank.route(atomic=True)
        def view():
            bank.pay(1)
            with bank.app.app_context():
                bank.pay(2)
            return "", 500 if bank.runs == 1 else 201

        assert (bank.post().status_code, bank.amounts()) == (500, [])
        assert (bank.post().status_code, bank.amounts()) == (201, [1, 2])

    def test_counts_an_outer_requests_write_that_an_inner_one_commits(self, bank):
        bank.route("/inner")(lambda: bank.session.commit() or {})

        @bank.route()
        def view():
            bank.add(), bank.session.flush()
            with bank.app.app_context():
                bank.post("/inner", key="inner")
            return "", 500

        assert ([bank.post().status_code for _ in range(2)], bank.amounts()) == ([500, 409], [5])

    def test_is_closed_after_each_try_of_a_task_with_no_teardown_function(self, bank):
        bank.app.teardown_appcontext_funcs.clear()
        seen = []

        @bank.task
        def read():
            seen.append(bank.session())
            attempt.on_commit(lambda: bank.run("SELECT 1"))

        with bank.app.app_context():
            read.defer(), read.defer()
            bank.session.commit()
        assert (run_tasks(bank.app), len({*seen}), bank.engine.pool.checkedout()) == (2, 2, 0)
