"""Many requests at once, in several workers."""

from tests.faults.ledger import IN_PROGRESS, Payment, is_replay, on, problem

pytestmark = on("sqlite", "postgresql", "mariadb")


def test_sixteen_copies_at_once_pay_once(ledger):
    with ledger.server(workers=4, threads=4, preload=True) as server:
        for mode in ["default", "atomic"] * 2:
            payment = Payment(ledger, server, mode=mode)

            copies = [payment.begin() for _ in range(16)]

            answers = [copy.result() for copy in copies]
            successes = [answer for answer in answers if answer.ok]
            assert {problem(answer) for answer in answers if not answer.ok} <= {IN_PROGRESS}
            assert sum(not is_replay(answer) for answer in successes) == 1
            assert payment.runs == 1
            payment.assert_paid_once(*successes)


def test_twelve_threads_on_a_pool_of_two_all_finish(ledger):
    config = {"SQLALCHEMY_ENGINE_OPTIONS": {"pool_size": 2, "max_overflow": 0}}
    with ledger.server(workers=1, threads=12, config=config) as server:
        payments = [Payment(ledger, server, mode=mode) for mode in ["default", "atomic"] * 12]

        # Authentication takes the session's connection first, which is what could deadlock.
        futures = [payment.begin({"Authenticate": "yes"}) for payment in payments]

        for payment, answer in zip(payments, [future.result() for future in futures], strict=True):
            payment.assert_paid_once(answer)
