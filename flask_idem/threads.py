"""Starts our threads, so that they carry nothing of the code that needed them first."""

import threading
from collections.abc import Callable
from contextvars import Context


def start_thread(function: Callable[[], object], name: str) -> threading.Thread:
    """Call ``function`` on a new thread, which has an empty context and cannot block the exit.

    Free-threaded Python and tracers such as Sentry give a thread its starter's context, and with
    it that request, its attempt and its body.
    """
    thread = threading.Thread(target=function, name=f"flask_idem.{name}", daemon=True)
    Context().run(thread.start)
    return thread
