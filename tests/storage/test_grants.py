"""Each kind of work runs under a role that has only the grants that it needs."""

import pytest
import sqlalchemy as sa
from cryptography.fernet import Fernet

from flask_idem import GiveUp, attempt
from tests.support.bank import KEY, UNKNOWN, Gate, is_replay, problem
from tests.support.processes import HOST

pytestmark = pytest.mark.databases("postgresql", "mariadb")

ALL = ("SELECT", "INSERT", "UPDATE", "DELETE")
KEYS = {"records": ALL, "reservations": ALL}
#: PostgreSQL alone has this sequence.
SEQUENCE = "history_number_seq"
CONFIG = {"TESTING": False, "IDEMPOTENCY_ENCRYPTION_KEYS": [Fernet.generate_key()]}


def serve_requests(bank, owner):
    gate = Gate()
    bank.route()(bank.pay)
    bank.route("/atomic", atomic=True)(bank.pay)
    bank.route("/refuse")(lambda: ("", 400))
    bank.route("/fail")(lambda: bank.pay() and ("", 500))
    bank.route("/steps")(lambda: [attempt.step("pay", bank.pay), attempt.derived_key("charge")])
    bank.route("/once")(lambda: list(bank.idem.once("award", 1, lambda: 7)))
    bank.route("/slow")(lambda: gate.wait() or bank.pay())

    for path, status in {"/pay": 201, "/atomic": 201, "/steps": 200, "/once": 200}.items():
        assert bank.post(path, key=path).status_code == status
        assert is_replay(bank.post(path, key=path))
    assert [bank.post("/refuse").status_code for _ in range(2)] == [400, 400]
    bank.post("/fail")
    assert problem(bank.post("/fail")) == UNKNOWN

    with gate.holding(lambda: bank.post("/slow", key="slow")):
        owner.lapse_reservations()
        assert bank.post("/slow", key="slow").status_code == 201
    owner.sql("UPDATE idempotency_records SET expires_at = 0 WHERE state = 'done'")
    again = bank.post(key="/pay")
    assert (again.status_code, is_replay(again)) == (201, False)


def run_tasks(bank, owner):
    pay = bank.idem.task(name="pay")(lambda: bank.add(7) and None)
    fail = bank.idem.task(name="fail")(give_up)
    with bank.app.app_context():
        pay.defer(), pay.using(key="deferred").defer(), fail.defer()
        bank.session.commit()
        pay.using(key="called")()
    bank.cli("work", "--once")
    assert (owner.amounts(), owner.count("tasks"), len(owner.cases())) == ([7, 7, 7], 1, 1)


def sweep(bank, owner):
    owner.route()(owner.pay)
    owner.post()
    owner.add_expired_records(3)
    owner.lapse_reservations()
    assert bank.cli("sweep").exit_code == 0
    assert (owner.count("records"), owner.count("reservations")) == (1, 0)


def inspect(bank, owner):
    leave_cases(bank, owner)
    for command in ("routes", "stats", "cases", "tasks", "history", "show-once award 1"):
        succeeds(bank, command)
    succeeds(bank, f"show --caller ann --key {KEY} --response")
    for case in bank.cases():
        succeeds(bank, f"show --id {case['id']}")


def operate(bank, owner):
    leave_cases(bank, owner)
    cases = [case["id"] for case in owner.cases()]
    decisions = ["--free", "--status 201 --body {}", "--free", "--discard"]
    for case, decision in zip(cases, decisions, strict=True):
        succeeds(bank, f"resolve {case} {decision} --yes --reason checked")
    succeeds(bank, f"forget --caller ann --key {KEY} --yes")
    succeeds(bank, "erase --caller ann --yes")
    succeeds(bank, "erase-once award 1 --yes")
    succeeds(bank, "rekey")
    succeeds(bank, "history")
    assert (bank.cases(), owner.count("history")) == ([], 7)


def prune_history(bank, owner):
    owner.sql("INSERT INTO idempotency_history (written_at, action) VALUES (0, 'forgotten')")
    succeeds(bank, "prune-history --before 2020-01-01 --yes")
    assert owner.count("history") == 0


def give_up():
    raise GiveUp("The account is closed.")


def leave_cases(bank, owner):
    """Leave an outcome, a domain key, the cases of two requests and those of two tasks."""
    bank.idem.task(name="fail")(give_up)
    fail = owner.idem.task(name="fail")(give_up)
    owner.route()(owner.pay)
    owner.route("/fail")(lambda: owner.pay() and ("", 500))
    owner.post(), owner.post("/fail", key="one"), owner.post("/fail", key="two")
    with owner.app.app_context():
        owner.idem.once("award", 1, lambda: 7)
        fail.defer(), fail.defer()
        owner.session.commit()
    owner.work()


def succeeds(bank, command):
    result = bank.cli(*command.split())
    assert result.exit_code == 0, (command, result.output, result.exception)


GRANTS = {
    serve_requests: KEYS,
    run_tasks: KEYS | {"tasks": ALL},
    sweep: dict.fromkeys(KEYS, ("SELECT", "DELETE")),
    inspect: dict.fromkeys([*KEYS, "tasks", "history"], ("SELECT",)),
    operate: {
        "records": ALL,
        "reservations": ("SELECT", "DELETE"),
        "tasks": ("SELECT", "UPDATE", "DELETE"),
        "history": ("SELECT", "INSERT"),
        SEQUENCE: ("USAGE",),
    },
    prune_history: {"history": ("SELECT", "DELETE")},
}


@pytest.fixture
def run_as_role(make_bank, database_url):
    """Runs one kind of work under a new role, which has its grants but for any that is withheld."""
    url = sa.make_url(database_url)
    name, owner = f"r{url.database[-24:]}", make_bank(**CONFIG)
    owner.task(name="creates the table")(lambda: None)
    is_postgresql = owner.engine.name == "postgresql"
    role = name if is_postgresql else f"{name}@'{HOST}'"
    owner.sql(f"CREATE USER {role}")
    owner.sql(f"GRANT SELECT, INSERT ON payment TO {role}")
    if is_postgresql:
        owner.sql(f"GRANT USAGE ON payment_id_seq TO {role}")
        owner.sql(f"REVOKE ALL ON DATABASE {url.database} FROM PUBLIC")
        owner.sql("REVOKE ALL ON SCHEMA public FROM PUBLIC")
        owner.sql(f"GRANT CONNECT ON DATABASE {url.database} TO {role}")
        owner.sql(f"GRANT USAGE ON SCHEMA public TO {role}")

    def run(work, withheld=None):
        for table, privilege in grants_for(work):
            if (table, privilege) != withheld and (is_postgresql or table != SEQUENCE):
                owner.sql(f"GRANT {privilege} ON idempotency_{table} TO {role}")
        as_role = url.set(username=name)
        work(make_bank(SQLALCHEMY_DATABASE_URI=as_role, create_tables=False, **CONFIG), owner)

    return run


def grants_for(work):
    return [(table, each) for table, privileges in GRANTS[work].items() for each in privileges]


@pytest.mark.parametrize("work", GRANTS)
def test_these_grants_are_enough(run_as_role, work, caplog):
    run_as_role(work)
    assert "denied" not in caplog.text


@pytest.mark.thorough
@pytest.mark.databases("postgresql")
@pytest.mark.parametrize(
    ("work", "table", "privilege"),
    [
        (work, table, privilege)
        for work in GRANTS
        for table, privilege in grants_for(work)
        if not (work is run_tasks and table in KEYS)  # A task uses its key as a request does.
    ],
)
def test_each_grant_is_needed(run_as_role, work, table, privilege):
    with pytest.raises((AssertionError, sa.exc.DBAPIError)):
        run_as_role(work, withheld=(table, privilege))
