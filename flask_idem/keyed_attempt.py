"""An attempt that holds a key: it commits its outcome, its steps or nothing."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

from flask import Request, Response

from .attempts import BaseAttempt, encode_result
from .errors import UsageError
from .options import Route
from .records import Case, Record, State, Ticket
from .routes import describe
from .runtime import Runtime
from .wire.redaction import redact
from .wire.responses import capture, spool, without_body


class KeyedAttempt(BaseAttempt):
    def __init__(
        self,
        runtime: Runtime,
        request: Request,
        route: Route,
        ticket: Ticket,
        record: Record | None,
    ) -> None:
        super().__init__(runtime, request, route, ticket.id)
        self._ticket = ticket
        #: The key's record as we last saw it, which is the only one that we may replace.
        self._record = record
        self._steps: dict[str, str] = (
            runtime.payloads.unpack(record.id, record.payload, dict[str, str]) if record else {}
        )
        self._steps_reached: set[str] = set()
        self._in_step = False
        self.transaction = runtime.transaction(deferred=route.atomic)
        self.completed = False

    def has_uncommitted_writes(self) -> bool:
        return self.transaction.has_flushed_writes() or super().has_uncommitted_writes()

    def may_have_acted(self) -> bool:
        """Whether running the view again could repeat something."""
        if not self._route.atomic or self._steps or len(self.callbacks):
            return True
        return self.transaction.has_committed_writes()

    def begin(self) -> None:
        if self._route.commit and self._route.atomic and self._sessions().in_transaction():
            # The app's later hook would commit what its earlier ones wrote, whatever the view does.
            self.transaction.commits.commit()
        if not self._route.atomic:
            self._open_case()

    def _open_case(self) -> None:
        """Commit "outcome unknown", which stands unless this attempt lives to replace it."""
        ticket, runtime = self._ticket, self._runtime
        case = self._build(State.UNKNOWN, Case(ticket.caller, ticket.key, self._route.retention_ms))
        how: dict[str, Any] = {"record": case, "replacing": self._record, "retention_ms": None}
        if runtime.database.dialect.single_writer:
            self._sessions.commit()
            self.transaction.commit(partial(runtime.records.write, **how))
        else:
            # Not on the session's connection, where a commit would drop a SET LOCAL.
            runtime.records.write_alone(**how)
        self._record = case

    def step(self, name: str, function: Callable[[], Any], /) -> Any:
        if fault := self._step_fault(name):
            self.transaction.commits.fail(UsageError(fault))
        if name not in self._steps:
            earlier_callbacks = len(self.callbacks)
            self._in_step = True
            try:
                steps = self._steps | {name: encode_result(function(), f"step {name!r}")}
                self._sessions.commit()
            except Exception:
                self.callbacks.take(earlier_callbacks)
                self.transaction.rollback()
                raise
            finally:
                self._in_step = False
            self._commit(self._build(State.STEPS, steps), earlier_callbacks)
            self._steps = steps
        self._steps_reached.add(name)
        return json.loads(self._steps[name])

    def _step_fault(self, name: str) -> str | None:
        if not self._route.atomic:
            return "Steps are for attempts that are retried. Remove them, or remove atomic=False."
        if self._in_step:
            return f"Step {name!r} is inside another step. Call them one after the other."
        if name in self._steps_reached:
            return f"Step {name!r} has already run in this request. Give each step its own name."
        if self.has_uncommitted_writes() or self.transaction.has_committed_writes():
            return (
                f"The view wrote before step {name!r}, and a retry would repeat that write."
                " Move it into a step, or after the last one."
            )
        return None

    def complete(self, response: Response) -> None:
        """Commit the view's writes and its response together."""
        stored = capture(response, self._runtime.settings.max_response_bytes)
        if stored.body is None and self.transaction.has_server_side_cursor:
            spool(response)  # The rest of the stream may need a cursor that our commit will close.
        if response.status_code >= 400:
            if self.has_uncommitted_writes():
                self._sessions.rollback()  # Takes their on_commit functions along.
        elif response.is_streamed:
            self.require_commit()  # Again, since the body has run only now and may have written.
        if self.secrets:
            stored = redact(stored, self.secrets, self.stored_results)
        record = self._build(State.DONE, stored, response.status_code)
        if not self._runtime.records.fits(record):
            record = self._build(State.DONE, without_body(stored), response.status_code)
        self._commit(record)
        self.completed = True

    def require_commit(self) -> None:
        if not self.has_uncommitted_writes():
            return
        if not self._route.commit:
            raise UsageError(
                "The view reported success but left writes uncommitted. Call db.session.commit()"
                " or rollback() in it, or pass commit=True if the app commits in a later hook."
            )
        self._sessions.commit()

    def refuse(self, status: int) -> None:
        """End with no outcome, so that the key can be used again."""
        callbacks = self.callbacks.take()
        wrote = self.transaction.has_committed_writes()
        if wrote and self._route.on_refusal is None:
            raise UsageError(
                f"The view committed a write and then answered {status}. Pass on_refusal='undo' if"
                " a retry must not repeat that write, or on_refusal='keep' if it must not be lost."
            )
        if not self._route.atomic:
            assert self._record is not None
            self.transaction.commit(partial(self._runtime.records.delete, record=self._record))
        elif self.transaction.commits.is_holding and not (
            wrote and self._route.on_refusal == "undo"
        ):
            self.transaction.commit()
        else:
            self.transaction.discard_uncommitted()
            return
        if wrote:
            self.callbacks.confirm(callbacks)

    def _build(self, state: State, content: object, status: int | None = None) -> Record:
        ticket, route = self._ticket, describe(self.request)
        return self._runtime.records.build(
            ticket.id, state, ticket.fingerprint, route, content, status
        )

    def _commit(self, record: Record, earlier_callbacks: int = 0) -> None:
        callbacks = self.callbacks.take(earlier_callbacks)
        self.transaction.commit(
            partial(
                self._runtime.records.write,
                record=record,
                replacing=self._record,
                retention_ms=self._route.retention_ms,
            )
        )
        self._record = record
        self.callbacks.confirm(callbacks)
