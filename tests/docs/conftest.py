import re

import pytest

from tests.docs.recipes import Recipe, first_block


@pytest.fixture
def cook(database_url, request):
    def cook(page, heading, *changes, **names):
        # The tests say when tasks run.
        settings = f'{database_url!r}\napp.config["IDEMPOTENCY_POLL_SECONDS"] = 0'
        base = first_block("README.md", "flask_idem").replace('"sqlite:///bank.db"', settings)
        block = first_block(f"docs/{page}.md", heading)
        for old, new in changes:
            assert old in block
            block = block.replace(old, new)
        if "Idempotency(" in block:
            base = re.sub(r"^idem = .*", "", base, flags=re.M)
        if "idem.protect(" in block:
            base = base.replace("@idempotent\n", "")
        recipe = Recipe(base + block, **names)
        request.addfinalizer(recipe.close)
        return recipe

    return cook
