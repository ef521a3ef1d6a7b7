"""Each Python block of the manual runs on top of the README's app, and each link works."""

import dataclasses
import inspect
import re
import uuid

import flask
import pytest
import sqlalchemy as sa
from flask_jwt_extended import create_access_token

import flask_idem
from flask_idem.cli import commands
from flask_idem.config.options import OnceOptions, Options, TaskOptions, UsingOptions
from flask_idem.config.settings import Settings
from flask_idem.routing.routes import write_routes
from flask_idem.testing import run_tasks
from tests.support.servers import PROJECT

PAGES = [PROJECT / "README.md", *sorted(PROJECT.glob("docs/*.md"))]


def blocks_of(page):
    """Return a page's examples. A block that is marked "continued" is part of the one before."""
    blocks = []
    fences = re.findall(r"^```python( continued)?\n(.*?)^```", page.read_text(), re.M | re.S)
    for is_continued, code in fences:
        blocks.append(blocks.pop() + code if is_continued else code)
    return blocks


README_APP = blocks_of(PAGES[0])[0]
EXAMPLES = {
    f"{page.stem}-{number}": block
    for page in PAGES
    for number, block in enumerate(blocks_of(page), 1)
}


def run(name, tmp_path):
    """Returns the names that the README's app and the example define."""
    names = {"__name__": __name__}
    no_threads = 'app.config["IDEMPOTENCY_POLL_SECONDS"] = 0\ndb = '
    source = README_APP.replace("bank.db", str(tmp_path / "bank.db"))
    exec(source.replace("\ndb = ", f"\n{no_threads}"), names)
    if EXAMPLES[name] != README_APP:
        exec(EXAMPLES[name], names)
    with names["app"].app_context():
        names["db"].create_all()
    return names


def example_with(text, tmp_path):
    (name,) = (name for name, block in EXAMPLES.items() if text in block)
    return run(name, tmp_path)


@pytest.mark.parametrize("name", EXAMPLES)
def test_example(name, tmp_path):
    names = run(name, tmp_path)
    app = names["app"]
    fixtures = {"app": app, "client": app.test_client()}
    for test in [value for key, value in names.items() if key.startswith("test_")]:
        test(*map(fixtures.get, inspect.signature(test).parameters))
    token = {}
    if "flask-jwt-extended" in app.extensions:
        with app.app_context():
            token = {"Authorization": f"Bearer {create_access_token('ann')}"}
    for rule, method in write_routes(app):
        if rule.endpoint.startswith("idempotency_console."):
            continue  # Its forms are for operators, and take no key.
        key = str(uuid.uuid4())
        headers = {"X-API-Key": "demo", "Idempotency-Key": key, "X-Request-Id": key} | token
        body = {"amount": 5, "id": key, "refresh_token": "first"}
        request = {"method": method, "headers": headers, "json": body}
        first, retry = (fixtures["client"].open(rule.rule, **request) for _ in range(2))
        assert first.status_code == retry.status_code < 300, rule
        is_exempt = "webhooks" in rule.rule or rule.rule == "/login"
        assert ("Idempotent-Replayed" in retry.headers) != is_exempt, rule
    names["idem"].close(app)


@pytest.mark.parametrize(
    ("name", "path", "payments", "retry_status"),
    [
        pytest.param("modes-1", "/deposits", [1, 1], 201, id="recover"),
        pytest.param("modes-2", "/deposits", [0, 1], 201, id="commit=True"),
        pytest.param("modes-3", "/deposits", [0, 1], 201, id="atomic=True"),
        pytest.param("modes-4", "/deposits", [1, 1], 201, id="steps"),
        pytest.param("README-1", "/payments", [1, 1], 409, id="default"),
        pytest.param("modes-5", "/cheques", [0, 0], 409, id="atomic=False"),
    ],
)
def test_the_table_of_modes(name, path, payments, retry_status, tmp_path):
    names = run(name, tmp_path)
    app, idem = names["app"], names["idem"]

    @app.before_request
    def fail_once_the_view_has_returned():
        if "X-Fail" in flask.request.headers:
            flask.after_this_request(lambda response: 1 / 0)

    def send(**headers):
        headers |= {"X-API-Key": "demo", "Idempotency-Key": "one"}
        status = app.test_client().post(path, json={"amount": 5}, headers=headers).status_code
        with app.app_context():
            return status, names["Payment"].query.count(), len(idem.cases())

    cases = int(retry_status == 409)
    assert send(**{"X-Fail": "yes"}) == (500, payments[0], cases or name == "modes-1")
    assert send() == (retry_status, payments[1], cases)
    idem.close(app)


@pytest.fixture
def accounts(tmp_path):
    """The quickstart's app that has tokens, sessions and strangers."""
    names = example_with("def holder_of", tmp_path)
    yield names["app"]
    names["idem"].close(names["app"])


def post(client, path, headers=(), **body):
    return client.post(path, json=body, headers={"Idempotency-Key": "same", **dict(headers)})


def test_a_user_has_one_scope_by_token_and_by_session(accounts):
    browser = accounts.test_client()
    assert post(browser, "/payments", amount=5).status_code == 401
    assert browser.post("/login").status_code == 200
    assert post(browser, "/payments", amount=5).status_code == 201
    retry = post(accounts.test_client(), "/payments", {"X-API-Key": "demo"}, amount=5)
    assert "Idempotent-Replayed" in retry.headers


def test_strangers_who_choose_one_key_are_kept_apart(accounts):
    ann, bob = accounts.test_client(), accounts.test_client()
    visits = [(ann, "ann"), (bob, "bob"), (ann, "ann")]
    answers = [post(client, "/sign-up", email=name, password=name) for client, name in visits]
    assert [answer.json for answer in answers] == [{"id": 2}, {"id": 3}, {"id": 2}]

    first = post(ann, "/refresh", refresh_token="first")
    assert post(bob, "/refresh", refresh_token="a guess").status_code == 401
    assert post(ann, "/refresh", refresh_token="first").json == first.json


@pytest.mark.parametrize(("commit", "left"), [(False, 1), (True, 0)])
def test_the_checklists_traps(commit, left, tmp_path):
    names = run("README-1", tmp_path)
    app, db, payment = names["app"], names["db"], names["Payment"]
    indexed, mailed = [], []
    sa.event.listen(db.session, "before_commit", lambda session: indexed.extend(session.new))

    @app.post("/write/<int:status>")
    @flask_idem.idempotent(commit=commit)
    def write(status):
        db.session.add(payment(amount=status))
        db.session.flush() if commit else db.session.commit()
        with db.engine.connect() as mailer:
            mailed.extend(mailer.scalars(sa.select(payment.id).filter_by(amount=status)))
        return {}, status

    for status in (201, 403):
        headers = {"X-API-Key": "demo", "Idempotency-Key": str(status)}
        assert app.test_client().post(f"/write/{status}", headers=headers).status_code == status
    with app.app_context():
        failures = payment.query.filter_by(amount=403).count()
    assert (failures, len(indexed), len(mailed)) == (left, 2 * left, 2 * left)
    names["idem"].close(app)


def test_the_deferred_receipt_is_sent_once(tmp_path, capsys):
    names = example_with("send_receipt.defer", tmp_path)
    for _ in range(2):
        post(names["app"].test_client(), "/orders", {"X-API-Key": "demo"}, amount=5)
    assert (run_tasks(names["app"]), capsys.readouterr().out) == (1, "5\n")
    names["idem"].close(names["app"])


def test_a_client_polls_for_what_was_accepted(tmp_path):
    names = example_with("def start_export", tmp_path)
    client = names["app"].test_client()
    (url,) = {post(client, "/exports", {"X-API-Key": "demo"}).location for _ in range(2)}
    assert client.get(url).json == {"done": False}
    assert (run_tasks(names["app"]), client.get(url).json) == (1, {"done": True})
    names["idem"].close(names["app"])


def test_a_message_that_comes_twice_is_collected_once(tmp_path):
    names = example_with("def on_message", tmp_path)
    for _ in range(2):
        names["on_message"]({"id": "m1", "amount": 5})
    with names["app"].app_context():
        assert names["Payment"].query.count() == 1
    names["idem"].close(names["app"])


@pytest.mark.parametrize("text", ["once = idem.once(", "session=session"])
def test_a_webhook_that_is_delivered_twice_writes_one_row(text, tmp_path):
    names = example_with(text, tmp_path)
    app, event = names["app"], {"id": "evt_1", "amount": 5}
    names["idem"].protect(app)
    answers = [app.test_client().post("/webhooks/payments", json=event).json for _ in range(2)]
    assert answers == [{"duplicate": False}, {"duplicate": True}]
    with app.app_context():
        assert [payment.amount for payment in names["Payment"].query] == [5]
    names["idem"].close(app)


def test_a_payout_that_gives_up_is_refunded(tmp_path):
    names = example_with("on_give_up=refund", tmp_path)
    with names["app"].app_context():
        names["pay_out"].defer(5)
        names["db"].session.commit()
        run_tasks(names["app"])
        assert [payment.amount for payment in names["Payment"].query] == [-5, 5]
        assert names["idem"].cases()[0].error == "GiveUp: The account is closed."
    names["idem"].close(names["app"])


def test_a_repair_commits_with_its_resolution(tmp_path):
    names = example_with("def complete_by_hand", tmp_path)
    app, idem = names["app"], names["idem"]
    app.post("/fail")(flask_idem.idempotent(atomic=False)(lambda: ({}, 502)))
    post(app.test_client(), "/fail", {"X-API-Key": "demo"})
    with app.app_context():
        names["complete_by_hand"](idem.cases()[0].id, 5)
    with app.app_context():
        assert (names["Payment"].query.count(), idem.history()[0].by) == (1, "billing")
    assert post(app.test_client(), "/fail", {"X-API-Key": "demo"}).json == {"paid": True}
    idem.close(app)


def test_the_console_admits_only_staff(tmp_path):
    names = example_with("idem.console(", tmp_path)
    client = names["app"].test_client()
    assert client.get("/admin/idempotency/").status_code == 403
    with client.session_transaction() as session:
        session["staff_email"] = "staff@example.com"
    assert client.get("/admin/idempotency/").status_code == 200
    names["idem"].close(names["app"])


def test_the_error_handler_renders_the_guards_errors(tmp_path):
    names = example_with("errorhandler(IdempotencyError)", tmp_path)
    response = names["app"].test_client().post("/payments")
    assert response.json == {"error": "IDEMPOTENCY_CALLER_UNKNOWN", "retryable": False}
    names["idem"].close(names["app"])


def prose_of(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page).lower(), re.M)
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", [*PAGES, PROJECT / "CHANGELOG.md"], ids=lambda page: page.stem)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose_of(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    listed = re.findall(r"\]\((.*?)\)", PAGES[0].read_text().split("## Manual")[1])
    assert sorted(PROJECT / path for path in listed) == PAGES[1:]


def test_the_manual_names_everything_public():
    manual = "".join(page.read_text() for page in PAGES)
    names = [
        *flask_idem.__all__,
        *(
            name
            for kind in (Options, OnceOptions, TaskOptions, UsingOptions)
            for name in kind.__annotations__
        ),
        *(f"IDEMPOTENCY_{field.name.upper()}" for field in dataclasses.fields(Settings)),
        *(f"flask idem {command}" for command in commands.commands),
    ]
    assert [name for name in names if f"`{name}" not in manual] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_files_that_a_page_names_exist(page):
    for path in re.findall(r"`((?:\w+/)+\w*(?:\.py)?)`", prose_of(page)):
        assert (PROJECT / path).exists() or (PROJECT / "flask_idem" / path).exists(), path


@pytest.mark.parametrize("page", ["architecture.md", "contributing.md"])
def test_the_files_that_a_maintainers_page_names_exist(page):
    names = re.findall(r"`([\w/]+(?:\.py|/)|tests/\w+)`", (PROJECT / "docs" / page).read_text())
    roots = PROJECT, PROJECT / "flask_idem"
    assert names
    assert [name for name in names if not any((root / name).exists() for root in roots)] == []
