"""Writes that do not look like one: functions, procedures, scripts, triggers and raw cursors."""

import pytest
import sqlalchemy as sa
from flask import request

from flask_idem import UsageError, attempt
from tests.support.bank import SERVERS, ignoring_result

INSERT = "INSERT INTO payment (amount) VALUES (5)"
TRIGGER = f"RETURNS trigger LANGUAGE plpgsql AS 'BEGIN {INSERT}; RETURN NULL; END'"

#: For each database, the set-up and then the statement of each disguise.
DISGUISES = {
    "postgresql": {
        "function": [
            f"CREATE FUNCTION debit() RETURNS void LANGUAGE sql AS '{INSERT}'",
            "SELECT debit()",
        ],
        "query": [f"WITH paid AS ({INSERT} RETURNING 1) TABLE paid"],
        "script": [f"SET LOCAL lock_timeout = 500; {INSERT};"],
        "block": [f"DO $$ BEGIN {INSERT}; END $$"],
        "trigger": [
            f"CREATE TABLE inbox (n int); CREATE FUNCTION route() {TRIGGER}",
            "CREATE TRIGGER route BEFORE INSERT ON inbox FOR EACH ROW EXECUTE FUNCTION route()",
            "INSERT INTO inbox VALUES (1)",
        ],
    },
    "mariadb": {
        "function": [
            f"CREATE FUNCTION debit() RETURNS int BEGIN {INSERT}; RETURN 1; END",
            "SELECT `debit` ()",
        ],
        "procedure": [f"CREATE PROCEDURE debit() {INSERT}", "CALL debit()"],
        "setting": [f"SET STATEMENT max_statement_time = 5 FOR {INSERT}"],
        "block": [f"BEGIN NOT ATOMIC {INSERT}; END"],
    },
    "sqlite": {
        "trigger": [
            "CREATE VIEW inbox AS SELECT 1 AS n",
            f"CREATE TRIGGER route INSTEAD OF INSERT ON inbox BEGIN {INSERT}; END",
            "INSERT INTO inbox VALUES (1)",
        ],
    },
}


def run(bank, statement):
    bank.session.execute(sa.text(statement))


def on_raw_cursor(bank):
    bank.session.connection().connection.cursor().execute(INSERT)


def assert_counts_as_a_write(bank, write):
    @bank.route()
    def view():
        write()
        if request.json["then"] == "step":
            attempt.step("later", dict)
        if request.json["then"] == "commit":
            bank.session.commit()
        return "", request.json["status"]

    for then, status, cause in [
        ("commit", 409, "on_refusal"),
        ("nothing", 200, "uncommitted"),
        ("step", 200, "before step"),
    ]:
        with pytest.raises(UsageError, match=cause):
            bank.post(json={"then": then, "status": status})
    for _ in range(2):
        bank.post(json={"then": "commit", "status": 303})
    assert bank.amounts() == [5]


def disguised_on(name):
    @pytest.mark.databases(name)
    @pytest.mark.parametrize("disguise", DISGUISES[name])
    def test(bank, disguise):
        *set_up, statement = DISGUISES[name][disguise]
        for step in set_up:
            bank.sql(step)
        assert_counts_as_a_write(bank, lambda: run(bank, statement))

    return test


test_on_postgresql, test_on_mariadb, test_on_sqlite = map(disguised_on, DISGUISES)


def test_on_a_raw_cursor(bank):
    assert_counts_as_a_write(bank, lambda: on_raw_cursor(bank))


def test_a_raw_cursors_write_can_be_rolled_back_after_a_commit(bank):
    bank.route()(lambda: [bank.pay(1), on_raw_cursor(bank), bank.session.rollback()][0])
    assert (bank.post().status_code, bank.amounts()) == (201, [1])


@pytest.mark.databases(*SERVERS)
def test_a_function_that_writes_on_another_connection_escapes(bank):
    set_up, statement = DISGUISES[bank.engine.name.replace("mysql", "mariadb")]["function"]
    bank.sql(set_up)
    bank.route()(lambda: bank.sql(statement))
    with pytest.raises(UsageError, match="escape"):
        bank.post()
    assert bank.amounts() == []


@pytest.mark.databases(*SERVERS)
def test_locks_and_built_in_functions_are_not_writes(bank):
    bank.app.before_request(ignoring_result(lambda: bank.add(1)))

    @bank.route()
    def view():
        run(bank, "SELECT upper('insert into'), now() FROM payment FOR UPDATE")
        bank.session.commit()
        return "", 404

    assert bank.post().status_code == 404


@pytest.mark.databases(*SERVERS)
@pytest.mark.parametrize("end", ["COMMIT", "ROLLBACK"])
def test_a_hidden_end_of_the_transaction_is_never_a_success(bank, database, end):
    statement = f"SELECT 1; {end}"
    if database == "mariadb":
        bank.sql(f"CREATE PROCEDURE tidy() {end}")
        statement = "CALL tidy()"
    bank.route()(lambda: [bank.pay(), run(bank, statement), bank.session.commit()][0])
    with pytest.raises(UsageError, match="request's transaction"):
        bank.post()
    assert bank.count("records") == 0
