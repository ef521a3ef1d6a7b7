import os

import pytest
from hypothesis import HealthCheck, settings

from tests.support.bank import Bank
from tests.support.databases import MariaDB, PostgreSQL

USUAL_DATABASES = ("sqlite", "postgresql", "psycopg2", "mariadb")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_generate_tests(metafunc):
    if "database" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker("databases")
        metafunc.parametrize("database", marker.args if marker else USUAL_DATABASES)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _no_skip_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _no_skip_in_ci((yield))


def _no_skip_in_ci(report):
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"CI allows no skips: {report.longrepr}"
    return report


def _serve(server_class):
    if not server_class.installed():
        pytest.skip(f"{server_class.__name__} is not installed")
    with server_class() as server:
        yield server


@pytest.fixture(scope="session")
def postgresql():
    yield from _serve(PostgreSQL)


@pytest.fixture(scope="session")
def mariadb():
    yield from _serve(MariaDB)


@pytest.fixture
def database_url(database, request, tmp_path):
    """An empty database."""
    if database in ("memory", "sqlite"):
        yield "sqlite://" if database == "memory" else f"sqlite:///{tmp_path}/test.db"
    elif database == "mariadb":
        server = request.getfixturevalue("mariadb")
        yield server.url(server.create_database())
    else:
        server = request.getfixturevalue("postgresql")
        name = server.create_database()
        yield server.url(name, "psycopg2" if database == "psycopg2" else None)
        server.execute(f"DROP DATABASE {name} WITH (FORCE)")


@pytest.fixture
def make_bank(database_url):
    """Builds apps on one database, and closes their connections afterwards."""
    banks = []

    def make(**options):
        banks.append(Bank(database_url, **options))
        return banks[-1]

    yield make
    for bank in banks:
        bank.close()


@pytest.fixture
def bank(make_bank):
    return make_bank()
