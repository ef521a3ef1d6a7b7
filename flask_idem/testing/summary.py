"""Builds the summary that ``--idem-twice`` prints at the end of a run."""

from collections import Counter
from collections.abc import Collection, Iterator
from typing import NamedTuple

from .route_coverage import RouteCoverage
from .send import HEADER_ON_FORM, Send
from .timing import Timing
from .verdicts import Heading, judge

_NEVER_REACHED = "Guarded, but no test got as far as the view"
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
    def of(cls, test: str, first: Send, second: Send | None, ignored: Collection[str]) -> "Entry":
        heading, detail = judge(first, second, ignored)
        timing = first.timing.value if first.timing else None
        return cls(str(first.name), test, heading.value, detail, timing, first.has_header_on_form)

    def __str__(self) -> str:
        return f"{self.route}: {self.heading}" + (f" ({self.detail})" if self.detail else "")


def summarise(entries: list[Entry], coverage: RouteCoverage) -> Iterator[tuple[str, list[str]]]:
    """Yield each heading with its lines. The most serious come last, where they stay on screen."""
    timings = {e.route: timing for timing in Timing for e in entries if e.timing == timing}
    lists = {str(t): {route for route in timings if timings[route] is t} for t in Timing}
    lists[_NEVER_REACHED] = coverage.guarded - coverage.reached
    lists[HEADER_ON_FORM] = {entry.route for entry in entries if entry.has_header_on_form}
    for title, routes in lists.items():
        if routes:
            yield f"{title}:", sorted(routes)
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
