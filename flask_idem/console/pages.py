"""Defines the console's views. Each reads its input, calls the extension and renders a page."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol
from urllib.parse import urlencode

from flask import redirect, request, url_for
from werkzeug.wrappers import Response

from ..errors import UsageError
from ..lifecycle.runtime import current_runtime
from ..operations.cases import WAITING, RecoveryCase
from ..operations.history import REASON_LENGTH, HistoryEntry
from ..operations.keys import KeyRecord
from ..operations.stats import census
from ..operations.tasks import PendingTask
from . import inputs
from .access import operator
from .error_page import BadInput, ErrorPage
from .rendering import render

PAGE_SIZE = 50
#: A task that has been due for this long suggests that no worker is taking it.
LATE_SECONDS = 300


class Operations(Protocol):
    """The methods of ``Idempotency`` that the console calls. Importing it would form a cycle."""

    @property
    def cases(self) -> Callable[..., list[RecoveryCase]]: ...
    @property
    def tasks(self) -> Callable[..., list[PendingTask]]: ...
    @property
    def history(self) -> Callable[..., list[HistoryEntry]]: ...
    @property
    def resolve(self) -> Callable[..., int]: ...
    def case(self, case_id: str, /) -> RecoveryCase | None: ...
    def lookup(self, caller: tuple[str, ...], key: str, /) -> KeyRecord | None: ...


@dataclass(frozen=True)
class Listing:
    """One page of a list, with the query strings of the first and the next page, if they differ."""

    rows: list[Any]
    first: str | None
    next: str | None


class Pages:
    """Holds the console's view functions, bound to one extension object."""

    def __init__(self, idem: Operations) -> None:
        self._idem = idem

    def overview(self) -> Response:
        return render("overview.html", census=census(current_runtime()), late_seconds=LATE_SECONDS)

    def cases(self) -> Response:
        listing = _listing(
            self._idem.cases,
            kind=inputs.kind(),
            route=inputs.text("route"),
            caller=inputs.caller(),
            since=inputs.time("since"),
            until=inputs.time("until"),
        )
        return render("cases.html", listing=listing, kinds=inputs.KINDS)

    def case(self, case_id: str) -> Response:
        return self._show_case(inputs.record_id(case_id))

    def resolve(self, case_id: str) -> Response:
        case_id, is_task = inputs.record_id(case_id), request.form.get("revision") == WAITING
        try:
            self._idem.resolve(
                case_id,
                **inputs.decision(),
                revision=inputs.required("revision", "Read the case again before you act on it."),
                reason=inputs.required("reason", "Give a reason, for the history."),
                by=operator(),
            )
        except (BadInput, UsageError) as error:
            page = (
                error
                if isinstance(error, BadInput)
                else ErrorPage(409, "That was refused", str(error))
            )
            if is_task:
                raise page from None
            return self._show_case(case_id, page)
        # If authorize has left changes in the app's session, resolve has joined that transaction.
        if session := current_runtime().sessions.existing():
            session.commit()
        return redirect(url_for(".case", case_id=case_id), 303)

    def tasks(self) -> Response:
        listing = _listing(self._idem.tasks, name=inputs.text("name"))
        return render("tasks.html", listing=listing, revision=WAITING, reason_length=REASON_LENGTH)

    def search(self) -> Response:
        return render("search.html", scope=None)

    def look_up(self) -> Response:
        if not (caller := inputs.caller()):
            raise BadInput("caller", "Give the caller. A key means nothing without one.")
        key = inputs.required("key", "Give the key. To list a caller's cases, filter the cases.")
        try:
            record = self._idem.lookup(caller, key)
        except UsageError as error:
            raise BadInput("caller", str(error)) from None
        return render(
            "search.html",
            scope=caller,
            key=key,
            record=record,
            case=record and self._idem.case(record.id),
            entries=self._idem.history(id=record.id, limit=PAGE_SIZE) if record else [],
        )

    def history(self) -> Response:
        typed_id = inputs.text("id")
        listing = _listing(
            self._idem.history, id=typed_id and inputs.record_id(typed_id), caller=inputs.caller()
        )
        return render("history.html", listing=listing)

    def _show_case(self, case_id: str, error_page: ErrorPage | None = None) -> Response:
        """Render a case with its history, and with the reason if an action was refused."""
        case = self._idem.case(case_id)
        entries = self._idem.history(id=case_id, limit=PAGE_SIZE)
        # Refill the form only if the case is unchanged. Otherwise the operator must decide afresh.
        is_current = case is not None and case.revision == request.form.get("revision")
        return render(
            "case.html",
            error_page.status if error_page else 200 if case or entries else 404,
            case_id=case_id,
            case=case,
            entries=entries,
            error_page=error_page,
            typed=request.form if is_current else {},
            reason_length=REASON_LENGTH,
        )


def _listing(find: Callable[..., list[Any]], **filters: object) -> Listing:
    """Fetch the page that the request's ``after`` parameter selects from ``find``."""
    after = inputs.text("after")
    try:
        rows = find(**filters, after=after, limit=PAGE_SIZE + 1)
    except UsageError as error:
        if after is None and not any(filters.values()):
            raise  # With no input, this can only be a mistake in the app's set-up.
        raise BadInput("after", str(error)) from None
    query = {name: value for name in filters if (value := request.args.get(name))}
    rows, is_last = rows[:PAGE_SIZE], len(rows) <= PAGE_SIZE
    return Listing(
        rows,
        first=urlencode(query) if after else None,
        next=None if is_last else urlencode(query | {"after": rows[-1].cursor}),
    )
