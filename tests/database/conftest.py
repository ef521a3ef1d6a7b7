import pytest

from tests.support.proxy import Proxy


@pytest.fixture
def proxy(database_url):
    with Proxy(database_url) as proxy:
        yield proxy


@pytest.fixture
def make_bank_beyond(proxy, make_bank):
    """Builds apps that reach their database through the proxy."""

    def make(**options):
        return make_bank(SQLALCHEMY_DATABASE_URI=proxy.url, **options)

    return make
