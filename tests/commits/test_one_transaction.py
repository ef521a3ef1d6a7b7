"""What we store for a write commits in that write's transaction, or we refuse before any commit."""

import threading
from contextlib import closing, nullcontext, suppress

import pytest
import sqlalchemy as sa
from flask import abort, g, request
from sqlalchemy.orm import Session

from flask_idem import GiveUp, UsageError, attempt
from flask_idem.testing import run_tasks
from tests.support.bank import KEY, SERVERS, THREE, UNKNOWN, ignoring_result, is_replay, problem

pytestmark = [pytest.mark.any_session, pytest.mark.databases(*THREE)]

INSERT = "INSERT INTO payment (amount) VALUES ({})"


@pytest.fixture
def second(bank):
    """Gives the app context's second session, which the app commits in teardown."""

    @bank.app.teardown_appcontext
    def commit(_error):
        if "second" in g:
            with g.pop("second") as session:
                session.commit()

    return lambda: g.setdefault("second", Session(bank.engine))


def mailing(bank):
    """Return a task, and the list of what it has sent."""
    sent = []
    return bank.task(lambda: sent.append(1), name="mail"), sent


def hidden_write(bank, way):
    """Return a function that writes a 7 through a session, in a way that no text shows."""
    if way == "raw cursor":
        return lambda s: s.connection().connection.cursor().execute(INSERT.format(7))
    if way == "CTE":
        paid = sa.insert(bank.Payment).values(amount=7).returning(bank.Payment.id).cte()
        return lambda s: s.execute(sa.select(paid)).all()
    body = INSERT.format(7)
    bank.sql(
        f"CREATE FUNCTION debit() RETURNS void LANGUAGE sql AS '{body}'"
        if bank.engine.name == "postgresql"
        else f"CREATE FUNCTION debit() RETURNS int BEGIN {body}; RETURN 1; END"
    )
    return lambda s: s.execute(sa.select(sa.func.debit())).all()


# Work that is left elsewhere

LEAVING = {
    "unflushed": lambda bank, other: other.add(bank.Payment(amount=5)),
    "flushed": lambda bank, other: other.add(bank.Payment(amount=5)) or other.flush(),
    "by a statement": lambda bank, other: other.execute(sa.text(INSERT.format(5))) and None,
}


@pytest.mark.parametrize("key", [KEY, None])
@pytest.mark.parametrize("how", LEAVING)
@pytest.mark.parametrize("work", ["commit=True", "step", "task"])
def test_a_success_that_leaves_its_row_in_a_second_session(bank, second, work, how, key):
    def leave():
        LEAVING[how](bank, second())

    task = bank.task(leave)
    call = {"commit=True": leave, "step": lambda: attempt.step("pay", leave), "task": task}[work]
    bank.route(required=False, commit=work == "commit=True")(lambda: call() or ({}, 201))
    with pytest.raises(UsageError, match="has left changes") as refusal:
        bank.post(key=key)
    assert ("db.session" in str(refusal.value)) == (bank.sessions == "db")
    assert (bank.amounts(), bank.count("records")) == ([], 0)


@pytest.mark.databases(*SERVERS)
@pytest.mark.parametrize("writes", [False, True])
def test_a_function_on_a_second_session_is_refused_only_if_it_has_written(bank, second, writes):
    write = hidden_write(bank, "function") if writes else lambda s: s.scalar(sa.func.ascii("a"))
    bank.route(commit=True)(lambda: write(second()) and ({}, 201))
    with pytest.raises(UsageError, match="uncommitted") if writes else nullcontext():
        assert bank.post().status_code == 201
    assert bank.amounts() == []


@pytest.mark.parametrize("how", LEAVING)
def test_a_deferred_task_that_leaves_its_row_in_a_second_session(bank, second, how):
    task = bank.task(lambda: LEAVING[how](bank, second()), name="pay")
    with bank.app.app_context():
        task.defer()
        bank.session.commit()
    assert (run_tasks(bank.app), bank.amounts(), len(bank.cases())) == (0, [], 1)


@pytest.mark.databases(*SERVERS)
@pytest.mark.parametrize("way", ["a hook's", "deliberate", "committed", "same connection", "read"])
def test_what_is_not_left_elsewhere(bank, second, way):
    if way == "a hook's":
        bank.app.before_request(lambda: LEAVING["unflushed"](bank, second()))

    @bank.route(commit=True)
    def view():
        bank.add(1)
        if way == "deliberate":
            with attempt.outside_transaction():
                LEAVING["flushed"](bank, second())
        elif way == "committed":
            LEAVING["flushed"](bank, second())
            second().commit()
        elif way == "same connection":
            g.joined = Session(bank.session.connection())
            LEAVING["flushed"](bank, g.joined)
        elif way == "read":
            second().scalars(sa.select(bank.Payment)).all()
        return {}, 201

    assert bank.post().status_code == 201
    assert sorted(bank.amounts()) == ([1] if way == "read" else [1, 5])


@pytest.mark.parametrize("change", ["adds", "changes", "flushes"])
@pytest.mark.parametrize("passes_it", [False, True])
def test_once_inside_a_session_of_the_apps(bank, change, passes_it):
    bank.sql(INSERT.format(0))

    @bank.plain_route()
    def webhook():
        with Session(bank.engine) as session, session.begin():
            payment = session.scalar(sa.select(bank.Payment))

            def pay():
                if change == "changes":
                    payment.amount += 5
                else:
                    LEAVING["unflushed" if change == "adds" else "flushed"](bank, session)

            bank.idem.once("paid", "event", pay, session=session if passes_it else None)
        return {}

    for _ in range(3):
        with nullcontext() if passes_it else pytest.raises(UsageError, match="session="):
            bank.post("/plain")
    assert (sum(bank.amounts()), bank.count("records")) == ((5, 1) if passes_it else (0, 0))


@pytest.mark.parametrize("ending", ["commit", "rollback", "close"])
def test_a_domain_key_that_is_never_committed_is_reported(bank, caplog, ending):
    expected = pytest.raises(UsageError, match="award") if ending == "close" else nullcontext()
    with bank.app.app_context(), expected:
        bank.idem.once("award", 1, lambda: bank.add() and None)
        getattr(bank.session, ending)()
    assert ("has not taken effect" in caplog.text) == (ending == "close")


def test_session_takes_only_a_session(bank):
    mail, _ = mailing(bank)
    with bank.app.app_context():
        with pytest.raises(UsageError, match="takes a Session, and not Engine"):
            bank.idem.once("award", 1, dict, session=bank.engine)
        with pytest.raises(UsageError, match="Only defer"):
            mail.using(session=Session(bank.engine))()


# Deferring


@pytest.mark.databases(*SERVERS)
@pytest.mark.parametrize("opener", ["session", "connection"])
@pytest.mark.parametrize("defers", ["before", "after"])
def test_defer_beside_a_transaction_of_the_views_own(bank, opener, defers):
    mail, sent = mailing(bank)

    @bank.route()
    def view():
        opened = bank.engine if opener == "connection" else sa.orm.sessionmaker(bank.engine)
        with opened.begin() as other:
            defers == "before" and mail.defer()
            other.execute(sa.text(INSERT.format(5)))
            defers == "after" and mail.defer()
        return {}, 201

    with pytest.raises(UsageError, match="session=") if defers == "after" else nullcontext():
        bank.post()
    run_tasks(bank.app)
    assert (bank.amounts(), sent) == (([5], [1]) if defers == "before" else ([], []))


@pytest.mark.parametrize("commits", [False, True])
def test_defer_in_a_given_session(bank, commits):
    mail, sent = mailing(bank)

    @bank.route()
    def view():
        with Session(bank.engine) as other:
            other.add(bank.Payment(amount=5))
            mail.using(session=other).defer()
            other.commit() if commits else other.rollback()
        return {}, 201

    bank.post()
    run_tasks(bank.app)
    assert (bank.amounts(), sent) == (([5], [1]) if commits else ([], []))


@pytest.mark.parametrize("event", ["after_insert", "after_flush", "before_commit"])
def test_a_listener_defers_a_task(bank, caplog, event):
    mail, sent = mailing(bank)
    with bank.app.app_context():
        target = bank.Payment if event == "after_insert" else bank.session()
        sa.event.listen(target, event, lambda *_: mail.defer(), once=True)
        bank.pay()
    assert (run_tasks(bank.app), sent, caplog.text) == (1, [1], "")


def test_a_task_leaves_the_unflushed_rows_for_the_apps_listeners(bank):
    (mail, _), seen = mailing(bank), []
    with bank.app.app_context():
        sa.event.listen(bank.session(), "before_commit", lambda s: seen.append(len(s.new)))
        mail.defer()
        bank.pay()
    assert seen == [1]


@pytest.mark.databases("mariadb")
def test_a_commit_raises_if_a_caught_deadlock_has_taken_its_task(bank):
    mail, _ = mailing(bank)
    bank.sql("INSERT INTO payment (id, amount) VALUES (1, 1), (2, 2)")
    touch = "UPDATE payment SET amount = amount + 10 WHERE id = {}".format
    with bank.app.app_context(), bank.engine.connect() as rival:
        for amount in range(20):  # InnoDB rolls back the transaction that has written less.
            rival.exec_driver_sql(INSERT.format(amount))
        rival.exec_driver_sql(touch(2))
        mail.defer()
        bank.run(touch(1))
        waiting = threading.Thread(target=rival.exec_driver_sql, args=[touch(1)])
        waiting.start()
        with pytest.raises(sa.exc.OperationalError, match="Deadlock"):
            bank.run(touch(2))
        waiting.join()
        bank.add(7)
        with pytest.raises(UsageError, match="Task 'mail' was lost"):
            bank.session.commit()
    assert (bank.amounts(), bank.count("tasks")) == ([1, 2], 0)


@pytest.mark.parametrize("savepoint", ["after it", "around it", "the connection's"])
def test_a_failed_statement_under_a_savepoint_stops_no_commit(bank, savepoint):
    mail, sent = mailing(bank)
    with bank.app.app_context():
        bank.add(1), bank.session.flush()
        savepoint == "after it" and mail.defer()
        owner = bank.session.connection() if savepoint == "the connection's" else bank.session
        with suppress(sa.exc.DBAPIError), owner.begin_nested():
            savepoint != "after it" and mail.defer()
            bank.run("SELECT nothing FROM payment")
        bank.pay()
    run_tasks(bank.app)
    assert (bank.amounts(), len(sent)) == ([1, 5], savepoint == "after it")


# A second session on the same connection


@pytest.mark.parametrize("commits", [False, True])
def test_a_second_session_on_the_connection_hides_no_write(bank, commits):
    mails = []

    @bank.route()
    def view():
        bank.pay(1)
        Session(bank.session.connection()).scalar(sa.select(1))
        bank.add(), bank.session.flush()
        attempt.on_commit(lambda: mails.append(1))
        bank.session.commit() if commits else bank.session.rollback()
        return {}, 402

    bank.post()
    assert mails == [1] * commits


def test_nor_does_it_let_a_lone_task_commit_an_abandoned_write(make_bank):
    bank = make_bank(TESTING=False)
    mail, _ = mailing(bank)

    @bank.route()
    def view():
        bank.pay(1)
        Session(bank.session.connection()).scalar(sa.select(1))
        bank.run(INSERT.format(5))
        mail.defer()
        return {}, 201

    bank.post()
    assert (bank.amounts(), bank.count("tasks")) == ([1], 0)


@pytest.mark.parametrize("commits", [False, True])
def test_on_commit_follows_the_session_that_the_view_has_opened(bank, commits):
    mails = []

    @bank.route()
    def view():
        bank.pay(1)
        with Session(bank.engine) as other:
            other.add(bank.Payment(amount=5))
            attempt.on_commit(lambda: mails.append(1))
            other.commit() if commits else other.rollback()
        return {}, 201

    bank.post()
    assert mails == [1] * commits


# Writes that no text shows

HIDDEN = {"postgresql": ["function", "CTE", "raw cursor"], "mysql": ["function", "raw cursor"]}


@pytest.mark.parametrize("fails_in", ["the task", "a step", "GiveUp"])
def test_a_keyed_call_that_fails_undoes_only_its_own_writes(bank, fails_in):
    def fail():
        bank.add(1), bank.session.flush()
        raise GiveUp if fails_in == "GiveUp" else LookupError

    task = bank.task(lambda: attempt.step("s", fail) if fails_in == "a step" else fail(), name="t")
    ways = HIDDEN.get(bank.engine.name, ["raw cursor"])
    for way in ways:
        write = hidden_write(bank, way)
        with bank.app.app_context():
            write(bank.session)
            with pytest.raises((LookupError, GiveUp)):
                task.using(key=way)()
            bank.session.commit()
    assert bank.amounts() == [7] * len(ways)
    assert len(bank.cases()) == len(ways) * (fails_in == "GiveUp")


@pytest.mark.databases("postgresql")
def test_a_keyed_call_runs_in_its_callers_transaction(bank):
    task = bank.task(lambda: bank.run("SHOW lock_timeout").scalar(), name="t")
    with bank.app.app_context():
        bank.run("SET LOCAL lock_timeout = '7s'")
        assert task.using(key=1)() == "7s"


def open_a_case(bank):
    bank.route()(lambda: bank.pay() and ("", 500))
    bank.post()
    return bank.cases()[0]["id"]


@pytest.mark.parametrize("commits", [False, True])
def test_a_decision_commits_with_a_hidden_repair_or_not_at_all(bank, commits):
    case = open_a_case(bank)
    # MySQL cannot be asked, and no event tells of a raw cursor.
    way = {"postgresql": "CTE", "mysql": "function", "sqlite": "raw cursor"}[bank.engine.name]
    write = hidden_write(bank, way)
    with bank.app.app_context():
        write(bank.session)
        bank.idem.resolve(case, free=True)
        bank.session.commit() if commits else bank.session.rollback()
    assert (bank.amounts(), len(bank.cases())) == (([5, 7], 0) if commits else ([5], 1))


@pytest.mark.parametrize("decision", ["resolve", "forget", "erase"])
@pytest.mark.parametrize("commits", [False, True])
def test_a_decision_in_a_given_session(bank, decision, commits):
    bank.route("/done")(bank.pay)
    case = open_a_case(bank)
    bank.post("/done", key="done")
    arguments = {"resolve": [case], "forget": ["ann", "done"], "erase": ["ann"]}[decision]
    with bank.app.app_context(), Session(bank.engine) as session:
        options = {"free": True} if decision == "resolve" else {}
        getattr(bank.idem, decision)(*arguments, session=session, **options)
        session.commit() if commits else session.rollback()
    assert (bank.count("history") > 0) == commits


@pytest.mark.databases(*SERVERS)
def test_a_decision_leaves_a_streamed_result_alone(bank):
    case = open_a_case(bank)
    with bank.engine.begin() as connection:
        connection.execute(sa.insert(bank.Payment), [{"amount": 1}] * 3000)
    with bank.app.app_context():
        query = sa.select(bank.Payment.id).execution_options(yield_per=100)
        with closing(bank.session.scalars(query)) as rows:
            next(rows)
            bank.idem.resolve(case, free=True)
            assert (len(rows.all()), bank.cases()) == (3000, [])


# Hooks


@pytest.mark.parametrize("ending", ["commit", "rollback"])
def test_giving_up_leaves_a_hooks_write_to_the_app(bank, ending):
    refund = bank.task(lambda: bank.add(-1) and None, name="refund")

    @bank.task(on_give_up=refund)
    def pay_out():
        raise GiveUp

    bank.app.before_request(lambda: bank.add(9) and bank.session.flush())

    @bank.route()
    def view():
        with suppress(GiveUp):
            pay_out()
        getattr(bank.session, ending)()
        return "", 500

    bank.post()
    run_tasks(bank.app)
    assert sorted(bank.amounts()) == ([-1, 9] if ending == "commit" else [-1])
    assert ([case["kind"] for case in bank.cases()], problem(bank.post())) == (
        ["failed task"],
        UNKNOWN,
    )


def test_at_most_once_does_not_commit_a_hooks_write(bank):
    bank.app.before_request(lambda: bank.add(9) and bank.session.flush())
    bank.route(atomic=False)(lambda: bank.session.rollback() or ("", 500))
    assert (bank.post().status_code, problem(bank.post()), bank.amounts()) == (500, UNKNOWN, [])


@pytest.mark.parametrize("status", [201, 400])
def test_a_hook_adds_a_row_that_the_view_completes(bank, status):
    bank.sql("INSERT INTO payment (amount, reference) VALUES (1, 'changed'), (2, 'deleted')")

    @bank.app.before_request
    @ignoring_result
    def hook():
        changed, deleted = bank.Payment.query.order_by(bank.Payment.id).all()
        bank.run(INSERT.format(3))
        changed.amount = 11
        bank.session.delete(deleted)
        g.payment = bank.add(None)

    bank.app.after_request(lambda response: bank.session.commit() or response)

    @bank.route(commit=True)
    def view():
        g.payment.amount = 5
        return ({}, 201) if request.json == 201 else abort(400)

    assert bank.post(json=status).status_code == status
    assert bank.amounts() == ([11, 3, 5] if status == 201 else [11, 3])


def test_the_record_joins_a_session_that_the_view_opens(bank):
    @bank.route()
    def view():
        with Session(bank.engine) as session:
            session.add(bank.Payment(amount=5))
            session.flush()
            session.commit() if request.json else session.rollback()
        return "", 500

    assert [bank.post(key="a", json=False).status_code for _ in range(2)] == [500, 500]
    assert [bank.post(json=True).status_code for _ in range(2)] == [500, 409]
    assert (bank.amounts(), is_replay(bank.post(json=True))) == ([5], False)
