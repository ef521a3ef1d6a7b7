"""The README's example runs from an installed copy, outside the checkout."""

import shutil
import subprocess
import sys
from zipfile import ZipFile

import pytest

from tests.docs.test_docs import README_APP
from tests.support.servers import PROJECT

CHECK = """
import importlib.metadata, importlib.resources, importlib.util, sys
from flask_idem.testing import check_endpoint

package = importlib.resources.files("flask_idem")
assert str(package).startswith(sys.prefix) and package.joinpath("py.typed").is_file()
(plugin,) = importlib.metadata.distribution("flask-idem").entry_points.select(group="pytest11")
assert importlib.util.find_spec(plugin.module)
key = {"X-API-Key": "demo"}
print(check_endpoint(app.test_client(), "/payments", json={"amount": 5}, headers=key))
"""


def run(directory, *command):
    return subprocess.check_output(command, cwd=directory, text=True, timeout=300)


def wheel(directory):
    source = directory / "source"
    litter = shutil.ignore_patterns(".*", "*.egg-info", "build", "dist")
    shutil.copytree(PROJECT, source, ignore=litter)
    run(source, sys.executable, "-m", "uv", "build", "--quiet")  # by way of an sdist
    built = next(source.glob("dist/*.whl"))
    modules = {path.relative_to(source).as_posix() for path in source.glob("flask_idem/**/*.py")}
    modules |= {
        path.relative_to(source).as_posix() for path in source.glob("*/console/templates/*")
    }
    with ZipFile(built) as archive:
        assert modules <= set(archive.namelist())
    return built


def git_url(_):
    if not (PROJECT / ".git").exists():
        pytest.skip("this is not a git checkout")
    return f"git+{PROJECT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, pytest.param(git_url, marks=pytest.mark.thorough)])
def test_installing(source, tmp_path):
    uv = (sys.executable, "-m", "uv", "--quiet")
    run(tmp_path, *uv, "venv", "--python", sys.executable, "env")
    run(tmp_path, *uv, "pip", "install", "--python", "env", source(tmp_path))
    (tmp_path / "app.py").write_text(README_APP + CHECK)
    assert "A duplicate was replayed" in run(tmp_path, tmp_path / "env/bin/python", "-I", "app.py")
