"""The example app, in a command that is killed just before or after a message's commit."""

import os
import signal

from sqlalchemy import event

import example_app
from example_app import consumer
from example_app.extensions import db


def create_app(when, message_id):
    app, book = example_app.create_app(), consumer.book

    def die(*_):
        os.kill(os.getpid(), signal.SIGKILL)

    def die_after_commit(connection):
        connection.connection.commit()
        die()

    def book_or_die(message):
        if message["id"] == message_id:
            event.listen(db.engine, "commit", die if when == "before" else die_after_commit)
        return book(message)

    consumer.book = book_or_die
    return app
