"""The ledger app with tasks. Each notes its start in the file that its argument names."""

import os

from flask import current_app

from benchmarks.guards import decorator
from benchmarks.ledger import Entry, create_app, pay_without_commit, session
from benchmarks.starts import note_start


def do_nothing(starts):
    note_start(starts)


def insert_a_row(starts):
    note_start(starts)
    session().add(Entry(caller="task", amount=1250))


def deferring_guard(app, db):
    decorate = decorator(app, db)
    app.tasks = {task.__name__: app.idem.task(task) for task in (do_nothing, insert_a_row)}
    return decorate


def pay_and_defer():
    answer = pay_without_commit()
    current_app.tasks["do_nothing"].defer(current_app.config.get("STARTS", os.devnull))
    session().commit()
    return answer


def task_app(url, **config):
    return create_app(url, deferring_guard, [pay_and_defer], **config)
