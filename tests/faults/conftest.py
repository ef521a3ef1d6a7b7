import pytest

pytest.register_assert_rewrite("tests.faults.ledger")

from tests.faults.ledger import Ledger  # noqa: E402


@pytest.fixture(scope="module")
def backend(request):
    """The name that a test's module is parametrised with."""
    return request.param


@pytest.fixture(scope="module")
def ledger(request, backend, tmp_path_factory):
    """Shared by a module's tests, as its server is: starting one costs more than most tests do."""
    directory = tmp_path_factory.mktemp("ledger")
    if backend == "sqlite":
        url = f"sqlite:///{directory}/ledger.db"
    else:
        server = request.getfixturevalue("mariadb" if backend == "mariadb" else "postgresql")
        url = server.url(server.create_database(), "psycopg2" if backend == "psycopg2" else None)
    with Ledger(url, directory) as ledger:
        yield ledger
