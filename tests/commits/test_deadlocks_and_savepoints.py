"""On MySQL a deadlock ends the whole transaction, and our savepoints must not hide that."""

import threading

import pytest
import sqlalchemy as sa

from tests.support.bank import ignoring_result

pytestmark = pytest.mark.databases("mariadb")

TOUCH = "UPDATE payment SET amount = amount + 10 WHERE id = {}"


@pytest.fixture
def prepare_deadlock(bank):
    """Gives a function after which the session's flush is a deadlock's victim."""
    bank.sql("INSERT INTO payment (id, amount) VALUES (1, 1), (2, 2)")

    def finish():
        rival.exec_driver_sql(TOUCH.format(1))
        rival.rollback()

    def prepare():
        payment = bank.session.get(bank.Payment, 2)
        bank.run(TOUCH.format(1))
        thread.start()
        payment.amount = 22

    thread = threading.Thread(target=finish)
    with bank.engine.connect() as rival:
        # InnoDB spares the transaction that has written more.
        rival.exec_driver_sql("INSERT INTO payment (amount) VALUES " + ", ".join(["(0)"] * 30))
        rival.exec_driver_sql(TOUCH.format(2))
        yield prepare
        thread.join()


def test_a_deadlock_over_a_hooks_rows_fails_the_request(bank, prepare_deadlock):
    bank.app.testing = False
    bank.app.before_request(prepare_deadlock)
    bank.app.before_request(ignoring_result(bank.add))
    bank.route(commit=True)(lambda: ({}, 201))
    assert bank.post().status_code >= 500
    assert bank.amounts() == [1, 2]


def test_a_keyed_call_raises_the_deadlock_itself(bank, prepare_deadlock):
    task = bank.task(lambda: prepare_deadlock() or bank.session.flush(), name="pay")
    with bank.app.app_context():
        bank.run("SELECT 1")
        with pytest.raises(sa.exc.OperationalError) as raised:
            task.using(key=1)()
    assert raised.value.orig.args[0] == 1213
