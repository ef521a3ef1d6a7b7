"""The verdicts of a whole run, by route."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from .advice import ADVICE, Fit
from .send import Send
from .verdicts import Heading, judge


class Entry(NamedTuple):
    """One write of one test, in the plain values that pytest-xdist can carry."""

    route: str
    test: str
    heading: str
    detail: str
    fit: int | None
    reasons: tuple[str, ...]

    @classmethod
    def of(cls, test: str, first: Send, second: Send | None) -> "Entry":
        (heading, detail), advice = judge(first, second), first.advice
        fit, reasons = (advice.fit.value, advice.reasons) if advice else (None, ())
        return cls(str(first.name), test, heading.value, detail, fit, reasons)

    def __str__(self) -> str:
        return f"{self.route}: {self.heading}" + (f" ({self.detail})" if self.detail else "")


def summarise(entries: list[Entry]) -> Iterator[tuple[str, list[str]]]:
    """Each heading with its lines. What most needs attention comes last, nearest the prompt."""
    for heading in Heading:
        if found := [entry for entry in entries if entry.heading == heading]:
            yield f"{heading}: {len(found)}", list(_by_route(found, heading))
    fits: dict[str, int] = {}
    reasons: defaultdict[tuple[str, int], set[str]] = defaultdict(set)
    for entry in entries:
        if entry.fit is not None:
            fits[entry.route] = max(entry.fit, fits.get(entry.route, entry.fit))
            reasons[entry.route, entry.fit].update(entry.reasons)
    for fit in Fit:
        if routes := sorted(route for route in fits if fits[route] == fit):
            yield ADVICE[fit], [_line(route, sorted(reasons[route, fit])) for route in routes]


def _by_route(entries: list[Entry], heading: Heading) -> Iterator[str]:
    counts = Counter((entry.route, entry.detail) for entry in entries)
    by_test = sorted(entries, key=lambda entry: entry.test)  # Workers finish in any order.
    tests = {(entry.route, entry.detail): entry.test for entry in by_test}
    is_as_meant = heading in (Heading.REPLAYED, Heading.REFUSED, Heading.UNPROTECTED)
    for (route, detail), count in sorted(counts.items()):
        example = "" if is_as_meant else f"as in {tests[route, detail]}"
        yield _line(f"{route} x{count}", [detail, example])


def _line(subject: str, remarks: Iterable[str]) -> str:
    return ": ".join(filter(None, [subject, ", ".join(filter(None, remarks))]))
