from contextlib import closing

import pytest
import sqlalchemy as sa

from tests.fuzz.hooks import no_hook
from tests.fuzz.stage import Stage
from tests.support.databases import PostgreSQL


@pytest.fixture(scope="session")
def postgresql():
    """The usual server allows no two-phase commits, so these tests have one of their own."""
    if not PostgreSQL.installed():
        pytest.skip("PostgreSQL is not installed")
    with PostgreSQL(settings={"max_prepared_transactions": 10}) as server:
        yield server


@pytest.fixture
def other_url(database_url, request, tmp_path):
    """This is a second empty database of the same kind."""
    url = sa.make_url(database_url)
    if url.get_backend_name() == "sqlite":
        yield f"sqlite:///{tmp_path}/other.db"
        return
    is_postgresql = url.get_backend_name() == "postgresql"
    server = request.getfixturevalue("postgresql" if is_postgresql else "mariadb")
    name = server.create_database()
    yield server.url(name, url.get_driver_name())
    if is_postgresql:
        server.execute(f"DROP DATABASE {name} WITH (FORCE)")


@pytest.fixture
def hook():
    """A test chooses other hooks by parametrizing this name."""
    return no_hook


@pytest.fixture
def stage(make_bank, database_url, other_url, hook):
    with closing(Stage(make_bank, database_url, other_url, hook)) as stage:
        yield stage
