"""Takes a write request's response from the app's teardown to the WSGI server."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from flask import Request, Response

from ..lifecycle.attempt import Attempt
from ..storage.fence import Overtaken
from .exchange import Exchange

DELIVERY = "flask_idem.delivery"


class Delivery:
    """Wraps one WSGI call, and ends the request's exchange, if it has one, after teardown.

    The status line is not sent until then, because a commit in a teardown function may still show
    that this attempt has been overtaken.
    """

    # There is no __init__, to save time for the unguarded writes that also come through here.
    exchange: Exchange | None = None
    _environ: dict[str, Any] | None = None
    _head: tuple[Any, ...] = ()

    def run(
        self,
        wsgi_app: Callable[..., Iterable[bytes]],
        environ: dict[str, Any],
        start_response: Callable[..., Any],
    ) -> Iterable[bytes]:
        """Call the WSGI app. If teardown shows the attempt to be overtaken, replace its answer."""
        environ[DELIVERY], self._environ, self._start_response = self, environ, start_response
        try:
            try:
                body = wsgi_app(environ, self._start)
            except BaseException:
                self._after_teardown(None)
                raise
            return body if self.exchange is None else self._send(self.exchange, body)
        except (Overtaken, BaseExceptionGroup) as error:
            # From 3.2 on, Flask gathers what teardown functions raise into a group.
            if self.exchange is None or not BaseExceptionGroup("", [error]).subgroup(Overtaken):
                raise
            return self.exchange.answer_overtaken()(environ, start_response)
        finally:
            self.exchange = self._environ = None

    def awaits(self, request: Request) -> bool:
        """Tell whether ``request`` is the one being served, and has no exchange yet.

        An app may make another request from a copy of the environ, which leads here too.
        """
        if self._environ is None or self.exchange is not None:
            return False
        return self._environ.get("werkzeug.request") in (None, request)

    def _start(self, *head: Any, **options: Any) -> Any:
        if self.exchange is None:
            return self._start_response(*head, **options)
        self._head = *head, *options.values()
        self._written: list[bytes] = []
        return self._written.append  # WSGI's write(), which middleware inside ours may use.

    def _send(self, exchange: Exchange, body: Iterable[bytes]) -> Iterable[bytes]:
        self._after_teardown(status := int(self._head[0][:3]) if self._head else 200)
        if self._head:
            line, headers, *rest = self._head
            # A later hook may have raised, or committed.
            write = self._start_response(
                line, [*headers, *exchange.retry_headers(status, headers)], *rest
            )
            for data in self._written:
                write(data)
        streamed = exchange.capture and exchange.capture.streamed
        if streamed:
            return _Stream(body, streamed)
        return _BodyBeforeReply(body, exchange.attempt) if exchange.attempt.awaits_reply else body

    def _after_teardown(self, status: int | None) -> None:
        self._environ = None
        if exchange := self.exchange:
            # A half-read stream_with_context would leave its request context on the thread.
            if status is None and exchange.capture and exchange.capture.streamed:
                exchange.capture.streamed.close()
            exchange.after_teardown(status)
            if status is None:
                exchange.attempt.collect_reply()  # No response will be closed.


class _BodyBeforeReply:
    """Sends the response body, and then collects the database's reply to storing the outcome."""

    def __init__(self, body: Iterable[bytes], attempt: Attempt) -> None:
        self._body, self._attempt = body, attempt

    def __iter__(self) -> Iterator[bytes]:
        # Not ``yield from``, which would close the body if the server dropped this iterator.
        for chunk in self._body:  # noqa: UP028
            yield chunk
        self._attempt.collect_reply()

    def close(self) -> None:
        try:
            self._attempt.collect_reply()
        finally:
            if close := getattr(self._body, "close", None):
                close()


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
