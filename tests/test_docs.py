"""Each Python block of the manual runs on top of the README's app, and each link works."""

import dataclasses
import inspect
import re
import uuid

import pytest
from flask_jwt_extended import create_access_token

import flask_idem
from flask_idem.cli import commands
from flask_idem.config.options import OnceOptions, Options, TaskOptions
from flask_idem.config.settings import Settings
from flask_idem.routing.routes import write_routes
from tests.support.servers import PROJECT

PAGES = [PROJECT / "README.md", *sorted(PROJECT.glob("docs/*.md"))]


def blocks_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S)


README_APP = blocks_of(PAGES[0])[0]
EXAMPLES = {
    f"{page.stem}-{number}": block
    for page in PAGES
    for number, block in enumerate(blocks_of(page), 1)
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_example(name, tmp_path):
    names = {"__name__": __name__}
    no_threads = 'app.config["IDEMPOTENCY_POLL_SECONDS"] = 0\ndb = '
    source = README_APP.replace("bank.db", str(tmp_path / "bank.db"))
    exec(source.replace("\ndb = ", f"\n{no_threads}"), names)
    if EXAMPLES[name] != README_APP:
        exec(EXAMPLES[name], names)
    app = names["app"]
    fixtures = {"app": app, "client": app.test_client()}
    with app.app_context():
        names["db"].create_all()

    for test in [value for key, value in names.items() if key.startswith("test_")]:
        test(*map(fixtures.get, inspect.signature(test).parameters))
    token = {}
    if "flask-jwt-extended" in app.extensions:
        with app.app_context():
            token = {"Authorization": f"Bearer {create_access_token('ann')}"}
    for rule, method in write_routes(app):
        key = str(uuid.uuid4())
        headers = {"X-API-Key": "demo", "Idempotency-Key": key, "X-Request-Id": key} | token
        request = {"method": method, "headers": headers, "json": {"amount": 5, "id": key}}
        first, retry = (fixtures["client"].open(rule.rule, **request) for _ in range(2))
        assert first.status_code == retry.status_code < 300, rule
        is_exempt = "webhooks" in rule.rule
        assert ("Idempotent-Replayed" in retry.headers) != is_exempt, rule
    names["idem"].close(app)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_the_manual_names_everything_public():
    manual = "".join(page.read_text() for page in PAGES)
    names = [
        *flask_idem.__all__,
        *(name for kind in (Options, OnceOptions, TaskOptions) for name in kind.__annotations__),
        *(f"IDEMPOTENCY_{field.name.upper()}" for field in dataclasses.fields(Settings)),
        *(field.name for field in dataclasses.fields(flask_idem.policies.Policy)),
        *(f"flask idem {command}" for command in commands.commands),
    ]
    assert [name for name in names if f"`{name}" not in manual] == []
