"""Judges what two sends show about a route, and builds the summary of ``--idem-twice``."""

from collections import Counter
from collections.abc import Iterator
from enum import StrEnum
from typing import NamedTuple

from .send import HEADER_ON_FORM, Send, Timing


class Heading(StrEnum):
    """The possible verdicts, as the summary words them and in its order."""

    REPLAYED = "The retry got the stored answer, and was not seen to write"
    REFUSED = "Both sends were refused alike, and the retry was not seen to write"
    UNGUARDED = "Sent only once, because no idempotency guard was found on the route"
    NOT_TWICE = "Not sent twice"
    NO_WRITE_SEEN = "Replayed, but neither send was seen to write, so no write is vouched for"
    NOT_REPLAYED = "The retry got the same answer, but not as a replay"
    CHANGED = "The retry did not get the first answer"
    WROTE_AGAIN = "The retry wrote to the database"


#: Under these headings nothing needs looking into, so no test is named.
_EXPECTED = Heading.REPLAYED, Heading.REFUSED, Heading.UNGUARDED


class Entry(NamedTuple):
    """Holds the verdict on one request of one test, in plain values that pytest-xdist can send."""

    route: str
    test: str
    heading: str
    detail: str
    timing: str | None
    has_header_on_form: bool

    @classmethod
    def of(cls, test: str, first: Send, second: Send | None) -> "Entry":
        heading, detail = _judge(first, second) if second else _judge_single(first)
        timing = first.timing.value if first.timing else None
        return cls(str(first.name), test, heading.value, detail, timing, first.has_header_on_form)

    def __str__(self) -> str:
        return f"{self.route}: {self.heading}" + (f" ({self.detail})" if self.detail else "")


def _judge(first: Send, second: Send) -> tuple[Heading, str]:
    """Compare a request's two sends, and say what was seen without guessing at its cause."""
    detail = f"{_describe(first)}, then {_describe(second)}"
    (status, body), (second_status, second_body) = _answer(first), _answer(second)
    if status == second_status and body != second_body:
        detail += " with another body"
    if tables := ", ".join(sorted(second.writes.tables())):
        detail += f"; wrote to {tables}"
    if (status, body) != (second_status, second_body):
        return Heading.CHANGED, detail
    if tables:
        return Heading.WROTE_AGAIN, detail
    if second.kind == "replayed":
        return Heading.REPLAYED if first.writes.tables() else Heading.NO_WRITE_SEEN, ""
    if first.kind == second.kind != "completed" and 300 <= status < 500:
        return Heading.REFUSED, _describe(first)
    return Heading.NOT_REPLAYED, detail


def _judge_single(send: Send) -> tuple[Heading, str]:
    """Explain why a request was sent only once."""
    if send.route is None:
        return Heading.UNGUARDED, "exempt" if send.is_exempt else ""
    if not send.route.terms.stores:
        return Heading.UNGUARDED, "its options or settings switch replay off"
    if send.error:
        return Heading.NOT_TWICE, _describe(send)
    if send.response:
        return Heading.NOT_TWICE, f"no key could be put in {send.route.terms.policy.key}"
    return Heading.NOT_TWICE, "it did not come through a test client"


def _answer(send: Send) -> tuple[int, object]:
    """Return the status and the body, less the member by which the policy marks a replay."""
    if send.response is None:
        return 0, None
    body = send.response.get_json(silent=True)
    if isinstance(body, dict) and send.policy and send.policy.replay_field:
        return send.response.status_code, body | {send.policy.replay_field: True}
    return send.response.status_code, send.response.get_data()


def _describe(send: Send) -> str:
    if send.response is None:
        return f"raised {type(send.error).__name__}"
    return f"{send.response.status_code} ({send.kind or 'before the guard'})"


def summarise(entries: list[Entry]) -> Iterator[tuple[str, list[str]]]:
    """Yield each heading with its lines. The most serious come last, where they stay on screen."""
    timings = {e.route: timing for timing in Timing for e in entries if e.timing == timing}
    lists = {str(t): {route for route in timings if timings[route] is t} for t in Timing}
    lists[HEADER_ON_FORM] = {entry.route for entry in entries if entry.has_header_on_form}
    yield from ((f"{title}:", sorted(routes)) for title, routes in lists.items() if routes)
    for heading in Heading:
        if found := [entry for entry in entries if entry.heading == heading]:
            yield f"{heading}: {len(found)}", list(_by_route(found, heading))


def _by_route(entries: list[Entry], heading: Heading) -> Iterator[str]:
    counts = Counter((entry.route, entry.detail) for entry in entries)
    by_test = sorted(entries, key=lambda entry: entry.test)  # Workers finish in any order.
    tests = {(entry.route, entry.detail): entry.test for entry in by_test}
    for (route, detail), count in sorted(counts.items()):
        example = "" if heading in _EXPECTED else f"as in {tests[route, detail]}"
        remarks = ", ".join(filter(None, [detail, example]))
        yield f"{route} x{count}" + (f": {remarks}" if remarks else "")
