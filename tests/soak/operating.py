"""An operator who keeps deciding while a soak runs."""

import threading
from contextlib import contextmanager, suppress

from sqlalchemy.exc import DBAPIError

from flask_idem import UsageError

WHO = {"by": "soak", "reason": "The plan says so."}


@contextmanager
def operating(local_app, url, decide, seconds):
    """Call `decide` at this interval, in an app context, until the block ends."""
    ended = threading.Event()

    def run():
        while not ended.wait(seconds):
            # The database may be down, or a worker may have got there first.
            with suppress(UsageError, DBAPIError, OSError), app.app_context():
                decide()

    with local_app(url) as app:
        (thread := threading.Thread(target=run)).start()
        try:
            yield
        finally:
            ended.set()
            thread.join()
