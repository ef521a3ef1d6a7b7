from contextlib import closing

import pytest

from tests.fuzz.hooks import no_hook
from tests.fuzz.stage import Stage


@pytest.fixture
def hook():
    """A test chooses other hooks by parametrizing this name."""
    return no_hook


@pytest.fixture
def stage(make_bank, database_url, hook):
    with closing(Stage(make_bank, database_url, hook)) as stage:
        yield stage
