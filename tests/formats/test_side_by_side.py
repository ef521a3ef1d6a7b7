"""The last release and this code share one database, as during a deploy and after a rollback."""

import io
import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
RELEASED = "c73cf42"
ENCRYPTED = {"FLASK_IDEMPOTENCY_ENCRYPTION_KEYS": json.dumps(["a" * 43 + "="])}


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    archive = subprocess.run(
        ["git", "archive", RELEASED, "flask_idem"], cwd=ROOT, capture_output=True
    )
    if archive.returncode:
        pytest.skip("This checkout has no history.")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder := tmp_path_factory.mktemp("released"), filter="data")
    return folder


@pytest.mark.databases("sqlite", "postgresql", "mariadb")
@pytest.mark.parametrize("settings", [{}, ENCRYPTED], ids=["plain", "encrypted"])
def test_each_version_reads_what_the_other_stores(database_url, released, settings):
    def run(code, *moves):
        script = Path(__file__).with_name("deployed_app.py")
        env = os.environ | settings | {"PYTHONPATH": str(code), "DATABASE_URL": database_url}
        result = json.loads(subprocess.check_output([sys.executable, script, *moves], env=env))
        assert Path(result.pop(0)).is_relative_to(code)
        return result

    assert run(released, "pay a", "fail b", "defer c", "defer d") == [201, 500, None, None]
    upgraded = ["pay a", "fail b", "cancel c", "pay e", "fail f", "fail g", "fail g", "defer h"]
    assert run(ROOT, *upgraded) == [201, 201, None, 201, 500, 500, 201, None]
    rolled_back = ["pay a", "fail b", "pay e", "fail f", "fail g", "defer c", "cases", "work"]
    assert run(released, *rolled_back) == [201, 201, 201, 409, 201, None, 1, [*"abdefgh"]]
    assert run(ROOT, "fail f", "cases", "work") == [201, 0, [*"abdefgh"]]
