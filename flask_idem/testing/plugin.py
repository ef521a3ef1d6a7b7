"""Registers ``pytest --idem-twice``. Without that flag, nothing else is imported or patched."""

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("flask-idem")
    group.addoption(
        "--idem-twice",
        action="store_true",
        help="Give each guarded write a key, send it twice, and hand the test the second answer.",
    )
    group.addoption(
        "--idem-ignore-table",
        action="append",
        default=[],
        metavar="TABLE",
        help="A table that a retry is meant to write to, such as an access log. May be repeated.",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "idem_once: --idem-twice leaves this test's requests alone")
    if config.getoption("idem_twice"):
        from .twice import TwiceHooks

        hooks = TwiceHooks(config.getoption("idem_ignore_table"))
        config.pluginmanager.register(hooks, "idem-twice")
