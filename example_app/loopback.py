"""Serves an app from a thread, on the loopback address only."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Thread

from flask import Flask
from werkzeug.serving import make_server

HOST = "127.0.0.1"


@contextmanager
def serving(app: Flask, port: int = 0) -> Iterator[str]:
    """Serve the app during the block, and yield its URL. If `port` is taken, use a free one."""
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
