"""The last stretch of a write request: from the app's teardown to the server."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from flask import Response

from ..storage.fence import Overtaken
from .exchange import Exchange

DELIVERY = "flask_idem.delivery"


class Delivery:
    """Ends the request's exchange, if it turns out to have one, once the app has done with it.

    Until then the status line is kept back, since a commit in a teardown function may yet show
    that this attempt has been overtaken.
    """

    def __init__(self, start_response: Callable[..., Any]) -> None:
        self.exchange: Exchange | None = None
        self.is_under_way = True
        self._start_response = start_response
        self._head: tuple[Any, ...] = ()

    def run(
        self, wsgi_app: Callable[..., Iterable[bytes]], environ: dict[str, Any]
    ) -> Iterable[bytes]:
        environ[DELIVERY] = self
        try:
            return self._deliver(wsgi_app, environ)
        finally:
            self.exchange = None

    def _deliver(
        self, wsgi_app: Callable[..., Iterable[bytes]], environ: dict[str, Any]
    ) -> Iterable[bytes]:
        try:
            try:
                body = wsgi_app(environ, self._start)
            except BaseException:
                self._hand_over(None)
                raise
            self._hand_over(int(self._head[0][:3]) if self._head else 200)
        except Overtaken:
            if self.exchange is None:
                raise
            return self.exchange.answer_overtaken()(environ, self._start_response)
        if self._head:
            self._start_response(*self._head)
        streamed = self.exchange and self.exchange.capture and self.exchange.capture.streamed
        return _Stream(body, streamed) if streamed else body

    def _start(self, *head: Any, **options: Any) -> Any:
        if self.exchange is None or not self.is_under_way:
            return self._start_response(*head, **options)
        self._head = *head, *options.values()
        return None

    def _hand_over(self, status: int | None) -> None:
        self.is_under_way = False
        if exchange := self.exchange:
            # A half-read stream_with_context would leave its request on the thread, for the next.
            if status is None and exchange.capture and exchange.capture.streamed:
                exchange.capture.streamed.close()
            exchange.hand_over(status)


class _Stream(Iterator[bytes]):
    """Closes the view's stream, even if a hook has sent something else in its place."""

    def __init__(self, body: Iterable[bytes], streamed: Response) -> None:
        self._chunks = iter(body)
        self._closers = [streamed.response, body]

    def __next__(self) -> bytes:
        try:
            return next(self._chunks)
        except StopIteration:
            self.close()
            raise
        except Overtaken:
            # The status has been sent, so all that we can do is break the connection off.
            raise ConnectionAbortedError("Another attempt has overtaken this one.") from None

    def close(self) -> None:
        while self._closers:
            if close := getattr(self._closers.pop(), "close", None):
                close()

    # Test clients drop a response unread, and its key would stay reserved.
    __del__ = close
