import gc
import os
import ssl
import sys
from zlib import crc32

import pytest
from hypothesis import HealthCheck, settings

from flask_idem.routing import marks
from tests.support.bank import Bank
from tests.support.databases import MariaDB, MySQL, PostgreSQL
from tests.support.plain_db import PLAIN_SESSIONS

_PSYCOPG2 = pytest.param("psycopg2", marks=pytest.mark.thorough)  # Many tests name it themselves.
USUAL_DATABASES = ("sqlite", "postgresql", _PSYCOPG2, "mariadb")
#: The names that the `databases` marker takes besides "memory" and "sqlite": a server, by its
#: fixture, and a driver, by SQLAlchemy's name for it and by its module.
SERVED_DATABASES = {
    "postgresql": ("postgresql", "psycopg", "psycopg"),
    "psycopg2": ("postgresql", "psycopg2", "psycopg2"),
    "pg8000": ("postgresql", "pg8000", "pg8000"),
    "mariadb": ("mariadb", "pymysql", "pymysql"),
    "mysqlclient": ("mariadb", "mysqldb", "MySQLdb"),
}

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--driver",
        action="append",
        default=[],
        choices=["pg8000", "mysqlclient"],
        help="use this driver for every test on its server, in place of the usual one",
    )
    parser.addoption(
        "--server",
        choices=["postgresql", "mysql"],
        help="run only the tests that use this server. MySQL takes MariaDB's place",
    )
    parser.addoption(
        "--one-database",
        action="store_true",
        help="run each test on just one of its databases and kinds of session",
    )


def pytest_generate_tests(metafunc):
    if "database" not in metafunc.fixturenames:
        return
    marker = metafunc.definition.get_closest_marker("databases")
    names = marker.args if marker else USUAL_DATABASES
    quick, turn = (
        [n for n in names if isinstance(n, str)],
        crc32(metafunc.function.__name__.encode()),
    )
    is_one = metafunc.config.getoption("one_database")
    names = [quick[turn % len(quick)]] if is_one else names
    if not _runs_on_any_session(metafunc):
        metafunc.parametrize("database", names)
        return
    if is_one:
        kinds = "db", *PLAIN_SESSIONS
        kind = kinds[turn // len(quick) % len(kinds)]
        metafunc.parametrize(("database", "sessions"), [_pair(names[0], kind)])
        return
    # Each plain kind of session gets one of the databases, and the others only in a thorough run.
    pairs = [_pair(name, "db") for name in names]
    for number, kind in enumerate(PLAIN_SESSIONS, turn + 1):
        for name in quick:
            is_its_turn = name == quick[number % len(quick)]
            pairs.append(_pair(name, kind, () if is_its_turn else pytest.mark.thorough))
    metafunc.parametrize(("database", "sessions"), pairs)


def _runs_on_any_session(metafunc):
    marker = metafunc.definition.get_closest_marker
    is_wanted = marker("any_session") and not marker("flask_sqlalchemy_only")
    return is_wanted and "sessions" in metafunc.fixturenames


def _pair(database, kind, marks=()):
    if not isinstance(database, str):
        (database,), marks = database.values, database.marks
    return pytest.param(
        database, kind, marks=marks, id=database if kind == "db" else f"{database}-{kind}"
    )


def pytest_collection_modifyitems(config, items):
    unwanted = {item for item in items if not _is_wanted(item, config.getoption("server"))}
    config.hook.pytest_deselected(items=list(unwanted))
    items[:] = [item for item in items if item not in unwanted]


def _is_wanted(item, server):
    if item.get_closest_marker("python312") and sys.version_info < (3, 12):
        return False
    if item.get_closest_marker("mysql"):
        return server == "mysql"
    if item.get_closest_marker("mariadb_only") and server == "mysql":
        return False
    if server is None:
        return True
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    if server == "postgresql" and any(v in (PostgreSQL, server) for v in parameters.values()):
        return True  # also if it starts a server of its own
    names = (parameters.get("database"), parameters.get("backend"))
    shared = [SERVED_DATABASES[name][0] for name in names if name in SERVED_DATABASES]
    return ("mariadb" if server == "mysql" else server) in (*shared, *item.fixturenames)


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


@pytest.fixture(scope="session", autouse=True)
def _less_overhead():
    gc.freeze()  # The modules and the collected tests stay to the end, so stop scanning them.
    with pytest.MonkeyPatch.context() as patch:
        # PyMySQL reads the system's certificates for each connection, which takes 30 ms.
        patch.setattr(ssl.SSLContext, "load_default_certs", lambda *_: None)
        yield


@pytest.fixture(autouse=True)
def _own_exemptions(monkeypatch):
    """`exempt("name")` holds for the whole process, and so would reach later tests."""
    monkeypatch.setattr(marks, "_exempt_everywhere", set(marks._exempt_everywhere))


def _serve(server_class):
    if not server_class.installed():
        pytest.skip(f"{server_class.__name__} is not installed")
    with server_class() as server:
        yield server


@pytest.fixture(scope="session")
def postgresql():
    yield from _serve(PostgreSQL)


@pytest.fixture(scope="session")
def mariadb(pytestconfig):
    yield from _serve(MySQL if pytestconfig.getoption("server") == "mysql" else MariaDB)


@pytest.fixture
def database_url(database, request, tmp_path):
    """An empty database."""
    if database in ("memory", "sqlite"):
        yield "sqlite://" if database == "memory" else f"sqlite:///{tmp_path}/test.db"
        return
    # A test keeps the name that it asked for, which is how it picks its SQL.
    swaps = {SERVED_DATABASES[name][0]: name for name in request.config.getoption("driver")}
    fixture, driver, module = SERVED_DATABASES[swaps.get(database, database)]
    pytest.importorskip(module)
    server = request.getfixturevalue(fixture)
    name = server.create_database()
    yield server.url(name, driver)
    if fixture == "postgresql":
        server.execute(f"DROP DATABASE {name} WITH (FORCE)")


@pytest.fixture
def sessions():
    """What the app gives flask_idem. The marker `any_session` adds plain SQLAlchemy's kinds."""
    return "db"


@pytest.fixture
def make_bank(database_url, sessions):
    """Builds apps on one database, and closes their connections afterwards."""
    banks = []

    def make(**options):
        banks.append(Bank(database_url, **{"sessions": sessions} | options))
        return banks[-1]

    yield make
    for bank in banks:
        bank.close()


@pytest.fixture
def bank(make_bank):
    return make_bank()
