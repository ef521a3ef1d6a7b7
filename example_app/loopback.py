"""Serve an app from a thread, to this machine only."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Thread

from flask import Flask
from werkzeug.serving import make_server

HOST = "127.0.0.1"


@contextmanager
def serving(app: Flask, port: int = 0) -> Iterator[str]:
    """Yield the app's URL, which has another port if this one is taken."""
    with _listen(port) as listener:
        server = make_server(HOST, port, app, threaded=True, fd=listener.fileno())
        Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"http://{HOST}:{listener.getsockname()[1]}"
        finally:
            server.shutdown()


def _listen(port: int) -> socket.socket:
    try:
        return socket.create_server((HOST, port))
    except OSError:
        return socket.create_server((HOST, 0))
