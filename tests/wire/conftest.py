import pytest


@pytest.fixture
def shop(make_bank):
    from tests.wire.shop import Shop  # It needs Flask-WTF, which `make test-lowest` lacks.

    return Shop(make_bank(SECRET_KEY="for tests"))
