"""Defines the console's overview, and its lists of cases, tasks and history."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any
from urllib.parse import urlencode

from flask import Response, request

from ..errors import UsageError
from ..lifecycle.runtime import current_runtime
from ..operations import cases as recovery
from ..operations import tasks as pending
from ..operations.history import entries
from ..operations.stats import census
from . import inputs
from .error_page import BadInput
from .rendering import render

PAGE_SIZE = 50
#: A task that has been due for this long suggests that no worker is taking it.
LATE_SECONDS = 300

#: The ways to read the filters, the exact one first. Each has its guesses, and what it finds.
_Readings = Iterator[tuple[dict[str, Any], Iterable[Any]]]


def overview() -> Response:
    return render("overview.html", census=census(current_runtime()), late_seconds=LATE_SECONDS)


def cases() -> Response:
    def readings(after: str | None) -> _Readings:
        typed, since, until = inputs.text("route"), inputs.time("since"), inputs.time("until")
        part = typed and inputs.spellings(typed)[-1]
        for caller in _callers():
            for guess in (None, part) if part else (None,):
                filters: Any = {"route": guess or typed, "since": since, "until": until}
                filters |= {"caller": caller, "kind": inputs.kind()}
                found = recovery.find(
                    current_runtime(), filters, after, PAGE_SIZE + 1, is_route_a_part=bool(guess)
                )
                yield {"caller": caller, "route_part": guess}, found

    return _listing("cases.html", readings, kinds=inputs.KINDS)


def tasks() -> Response:
    def readings(after: str | None) -> _Readings:
        runtime, typed = current_runtime(), inputs.text("name")
        yield {}, pending.find(runtime, typed, None, after)
        for name in runtime.store.tasks.names() if typed and runtime.store.tasks else ():
            if inputs.spellings(typed or "")[-1].lower() in name.lower():
                yield {"name": name}, pending.find(runtime, name, None, after)

    return _listing("tasks.html", readings, revision=recovery.WAITING)


def history() -> Response:
    def readings(after: str | None) -> _Readings:
        record_id = (typed := inputs.text("id")) and inputs.record_id(typed)
        for caller in _callers():
            yield {"caller": caller}, entries(current_runtime(), record_id, caller, after)

    return _listing("history.html", readings)


def _callers() -> Iterable[tuple[str, ...] | None]:
    return inputs.callers(inputs.text("caller")) or (None,)


def _listing(
    template: str, readings: Callable[[str | None], _Readings], **values: object
) -> Response:
    """Render a page of the first reading that finds anything, or the filters with their fault."""
    rows, matched, fault = [], {}, None
    try:
        for guesses, found in readings(inputs.text("after")):
            if rows := list(islice(found, PAGE_SIZE + 1)):
                matched = guesses
            if rows or "exact" in request.args:  # The console's own links need no guesses.
                break
    except (BadInput, UsageError) as error:
        if not any(request.args.values()):
            raise  # With no input, this can only be a mistake in the app's set-up.
        fault = str(error)
    query = {name: value for name, value in request.args.items() if value and name != "after"}
    rows, is_last = rows[:PAGE_SIZE], len(rows) <= PAGE_SIZE
    return render(
        template,
        400 if fault else 200,
        rows=rows,
        matched=matched,
        fault=fault,
        first_page=urlencode(query) if request.args.get("after") else None,
        next_page=None if is_last else urlencode(query | {"after": rows[-1].cursor}),
        **values,
    )
