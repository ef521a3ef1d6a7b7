"""The hooks of a pytest run under ``--idem-twice``."""

from collections.abc import Generator
from contextlib import nullcontext
from typing import Any

import pytest

from .summary import Entry, summarise
from .twice import sending_twice

_NAME = "idem-twice"


class TwiceSession:
    def __init__(self) -> None:
        self._entries: list[Entry] = []

    def _run_phase(self, item: pytest.Item, phase: str) -> Generator[None, object, object]:
        own: list[Entry] = []
        twice = sending_twice(lambda *sends: own.append(Entry.of(item.nodeid, *sends)))
        try:
            with nullcontext() if item.get_closest_marker("idem_once") else twice:
                return (yield)
        finally:
            self._entries += own
            # pytest shows it if the test fails, and it is the likeliest explanation.
            item.add_report_section(phase, _NAME, "\n".join(map(str, own)))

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
            output[_NAME] = [tuple(entry) for entry in self._entries]

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        # A worker that crashed has no output.
        self._entries += map(Entry._make, getattr(node, "workeroutput", {}).get(_NAME, ()))

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        terminalreporter.section(_NAME)
        if not self._entries:
            terminalreporter.line("No test sent a write to a Flask app through a test client.")
        for heading, lines in summarise(self._entries):
            terminalreporter.line(heading, bold=True)
            for line in lines:
                terminalreporter.line(f"  {line}")
