"""``pytest --idem-twice``. Without that flag it loads and changes nothing."""

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("flask-idem").addoption(
        "--idem-twice",
        action="store_true",
        help="Give each guarded write a key, send it twice, and hand the test the second answer.",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "idem_once: --idem-twice leaves this test's requests alone")
    if config.getoption("idem_twice"):
        from .session import TwiceSession

        config.pluginmanager.register(TwiceSession(), "idem-twice")
