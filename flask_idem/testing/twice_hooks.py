"""Defines the pytest hooks that are active under ``--idem-twice``."""

from collections.abc import Collection, Generator
from contextlib import nullcontext
from typing import Any

import pytest

from .route_coverage import RouteCoverage
from .summary import Entry, summarise
from .twice import sending_twice

_NAME = "idem-twice"


class TwiceHooks:
    """Sends each test's writes twice, collects the verdicts and prints the summary.

    Under pytest-xdist, each worker passes what it has collected to the controller.
    """

    def __init__(self, ignored_tables: Collection[str]) -> None:
        self._ignored = ignored_tables
        self._coverage = RouteCoverage()
        self._entries: list[Entry] = []

    def _run_phase(self, item: pytest.Item, phase: str) -> Generator[None, object, object]:
        """Wrap a test's setup, call or teardown, so that the writes of fixtures count too."""
        entries_of_phase: list[Entry] = []
        twice = sending_twice(
            lambda first, second: entries_of_phase.append(
                Entry.of(item.nodeid, first, second, self._ignored)
            )
        )
        is_left_alone = item.get_closest_marker("idem_once")
        try:
            with self._coverage.watching(), nullcontext() if is_left_alone else twice:
                return (yield)
        finally:
            self._entries += entries_of_phase
            # pytest shows this section if the test fails, which the second send may explain.
            item.add_report_section(phase, _NAME, "\n".join(map(str, entries_of_phase)))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, object, object]:
        return (yield from self._run_phase(item, "setup"))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, object, object]:
        return (yield from self._run_phase(item, "call"))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None, object, object]:
        return (yield from self._run_phase(item, "teardown"))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if (output := getattr(session.config, "workeroutput", None)) is not None:
            entries = [tuple(entry) for entry in self._entries]
            output[_NAME] = entries, self._coverage.guarded, self._coverage.reached

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        # A worker that crashed has no output.
        entries, guarded, reached = getattr(node, "workeroutput", {}).get(_NAME, ((), (), ()))
        self._entries += map(Entry._make, entries)
        self._coverage.guarded.update(guarded)
        self._coverage.reached.update(reached)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        terminalreporter.section(_NAME)
        if not self._entries:
            terminalreporter.line("No test sent a write to a Flask app through a test client.")
        for heading, lines in summarise(self._entries, self._coverage):
            terminalreporter.line(heading, bold=True)
            for line in lines:
                terminalreporter.line(f"  {line}")
