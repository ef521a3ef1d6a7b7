import pytest

from tests.console.desk import Desk


@pytest.fixture
def desk(bank):
    return Desk(bank)
