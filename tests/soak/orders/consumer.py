"""A process that calls a keyed task for each message: python -m tests.soak.orders.consumer."""

import threading
import time
from functools import partial

from flask_idem import GiveUp, IdempotencyError
from tests.soak.orders import plan, sabotage
from tests.soak.orders.app import create_app
from tests.soak.orders.broker import Broker
from tests.soak.orders.shop import meet
from tests.soak.orders.tasks import pay_out, top_up

THREADS = 4
POLL_SECONDS = 0.1
TASKS = {plan.TOP_UP_MESSAGES: top_up, plan.PAYOUT_MESSAGES: pay_out}


def consume(app):
    broker = Broker(app.config["BROKER_DIRECTORY"])
    while True:
        broker.deliver(partial(handle, app))
        time.sleep(POLL_SECONDS)


def handle(app, message):
    """Return a status and a body, as a view would, or `None` to have the message again."""
    try:
        with app.app_context():
            answer = call_task(**message)
            meet(plan.BEFORE_ACKNOWLEDGING, message["reference"])
            return answer
    except IdempotencyError as error:
        return None if error.retryable else (error.code, {"code": error.error_code})
    except Exception:
        app.logger.exception("The message %s will come again.", message["reference"])
        return None


def call_task(topic, reference, account, amount):
    task = TASKS[topic].using(key=sabotage.task_key(reference), caller=account)
    try:
        return 201, {"receipts": task(reference, amount) or []}  # A worker's run leaves no result.
    except GiveUp:
        return 402, {"error": "refused"}


def main():
    app = create_app()
    threads = [threading.Thread(target=consume, args=[app]) for _ in range(THREADS)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


if __name__ == "__main__":
    main()
