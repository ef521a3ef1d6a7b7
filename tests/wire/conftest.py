import pytest

from tests.wire.shop import Shop


@pytest.fixture
def shop(make_bank):
    return Shop(make_bank(SECRET_KEY="for tests"))
