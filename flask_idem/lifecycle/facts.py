"""Gathers the facts that tell an operator which piece of work a case is."""

import re
import sys
import sysconfig
import time
from collections.abc import Collection, Mapping
from pathlib import Path
from traceback import walk_tb

from flask import has_request_context, request
from msgspec.structs import replace

from ..errors import UsageError
from ..storage import values
from ..storage.records import ErrorPlace, Facts
from .results import Results

#: The most that one attempt's notes may take, as JSON.
NOTES_BYTES = 4096
_MOST_DERIVED_KEYS = 20

_TRACEPARENT = re.compile(r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")
_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    f"{Path(__file__).parent.parent}/",
    "<",
)


def gather(secrets: Collection[str] = ()) -> Facts:
    """Return the facts of work that begins now, in the current request if there is one."""
    arguments, header = {}, ""
    if has_request_context():
        current = request._get_current_object()  # type: ignore[attr-defined]
        header = current.environ.get("HTTP_TRACEPARENT", "")
        for name, value in (current.view_args or {}).items():
            # Any other argument may be a token or a name. So may a number that needs more bits.
            if type(value) is int and name not in secrets and -(2**63) <= value < 2**63:
                arguments[name] = value
    return Facts(time.time_ns() // 1_000_000, arguments, _traceparent(header))


def _traceparent(header: str) -> str | None:
    if (trace := sys.modules.get("opentelemetry.trace")) is not None:
        span = trace.get_current_span().get_span_context()
        if span.is_valid:
            return f"00-{span.trace_id:032x}-{span.span_id:016x}-{span.trace_flags:02x}"
    return found[0] if header and (found := _TRACEPARENT.match(header)) else None


def with_notes(facts: Facts, notes: Mapping[str, object], results: Results) -> Facts:
    """Add ``notes`` to the facts. Raise if they cannot be stored, or are too large."""
    earlier = values.decode(facts.notes) if facts.notes else {}
    text = results.encode({**earlier, **notes}, "attempt.note")
    if len(text) > NOTES_BYTES:
        raise UsageError(f"An attempt's notes are at most {NOTES_BYTES:,} bytes of JSON in all.")
    return replace(facts, notes=text)


def with_derived_key(facts: Facts, name: str, key: str) -> Facts:
    if len(facts.derived_keys) >= _MOST_DERIVED_KEYS:
        return facts
    return replace(facts, derived_keys=facts.derived_keys | {_storable(str(name)[:200]): key})


def _storable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def with_error(facts: Facts, error: BaseException) -> Facts:
    """Add the exception's type, and the last line of the app's own that it came through."""
    places = [(frame.f_code.co_filename, line) for frame, line in walk_tb(error.__traceback__)]
    own = [place for place in places if not place[0].startswith(_LIBRARIES)]
    file, line = (own or places or [("", 0)])[-1]
    return replace(facts, error=ErrorPlace(type(error).__name__, _storable(file), line or 0))
