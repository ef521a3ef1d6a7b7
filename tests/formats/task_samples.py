"""The tasks behind the stored-format fixtures of tasks. Add to them; never change one.

`python -m tests.formats.task_samples N > tests/formats/tasks_vN.json` pins format N.
"""

import json
import sys
from contextlib import suppress
from datetime import date, timedelta
from decimal import Decimal

import sqlalchemy as sa
from flask import abort

import flask_idem
from flask_idem import attempt
from tests.formats.samples import ENCRYPTION_KEY
from tests.support.bank import Bank

PRICE = Decimal("1.10")


class Tasks:
    """While the provider is down, each of them stops after its first step."""

    def __init__(self, bank):
        self.is_provider_up, self.seen = True, []

        def work(name, amount):
            price = attempt.step("hold", lambda: bank.add(-amount) and PRICE)
            if not self.is_provider_up:
                abort(502)
            self.seen.append((name, price, attempt.derived_key("send")))
            bank.add(amount)
            return price

        self.send = bank.task(work, name="send", backoff=timedelta(hours=1))
        self.fail = bank.task(lambda *arguments: work(*arguments), name="fail", retries=0)
        bank.route()(lambda: [self.send("in a view", 1)])


class TasksSinceFormat3(Tasks):
    def __init__(self, bank):
        super().__init__(bank)
        self.refund = bank.task(lambda day: self.seen.append(("refund", day)), name="refund")

        @bank.task(on_give_up=self.refund)
        def refused(day):
            raise flask_idem.GiveUp("The account is closed.")

        self.refused = refused


def record(format_):
    bank = Bank("sqlite://", IDEMPOTENCY_ENCRYPTION_KEYS=ENCRYPTION_KEY)
    tasks = (Tasks if format_ < 3 else TasksSinceFormat3)(bank)
    tasks.is_provider_up = False
    bank.post()
    with bank.app.app_context():
        tasks.send.defer("half done", 2)
        tasks.fail.defer("failed", 3)
        bank.idem.once("price", 1, lambda: PRICE)
        bank.session.commit()
        bank.work()
        tasks.send.defer("waiting", amount=4)
        bank.session.commit()
        if format_ >= 3:
            record_since_format_3(bank, tasks)
    with bank.engine.connect() as connection:
        return {
            table: [
                *map(
                    dict,
                    connection.execute(sa.text(f"SELECT * FROM idempotency_{table}")).mappings(),
                )
            ]
            for table in ("records", "tasks")
        }


def record_since_format_3(bank, tasks):
    tasks.is_provider_up = True
    tasks.send.using(key=("done", 1))("keyed and done", 5)
    tasks.send.using(key="later", delay=timedelta(days=1), caller="ann").defer("keyed", 6)
    bank.session.commit()
    with suppress(flask_idem.GiveUp):
        tasks.refused.using(key=1)(date(2027, 1, 2))


if __name__ == "__main__":
    print(json.dumps(record(int(sys.argv[1])), default=bytes.hex, indent=1))
