"""The example app, in a worker that a request can kill at its n-th moment.

The moments are both sides of each statement on the app's engine, both sides of the call to the
provider, and the end of the request, when only the answer is left to send.
"""

import os
import signal

import requests
from flask import g, has_request_context, request, request_finished
from sqlalchemy import event

import example_app
from example_app.extensions import db


def moment(*_args, **_kwargs):
    if has_request_context():
        g.moments = g.get("moments", 0) + 1
        if g.moments == request.headers.get("Die-At", type=int):
            os.kill(os.getpid(), signal.SIGKILL)


def create_app():
    app = example_app.create_app()
    with app.app_context():
        event.listen(db.engine, "before_cursor_execute", moment)
        event.listen(db.engine, "after_cursor_execute", moment)
    request_finished.connect(moment, app)
    send = requests.Session.send

    def send_between_moments(*args, **kwargs):
        moment()
        response = send(*args, **kwargs)
        moment()
        return response

    requests.Session.send = send_between_moments
    return app
