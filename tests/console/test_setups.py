"""The console among the app's other extensions, and while its database is away."""

import pytest

from flask_idem import policies
from tests.console.desk import Desk, link, words
from tests.support.bank import Bank
from tests.support.databases import MariaDB, PostgreSQL

pytestmark = pytest.mark.databases("sqlite")


@pytest.mark.parametrize("policy", policies.BUILT_IN)
def test_under_protect(bank, policy):
    desk = Desk(bank)
    bank.idem.protect(bank.app, policy=policies.BUILT_IN[policy])
    assert "Discarded by Olga" in words(desk.act(desk.fail_task(), "discard"))
    assert bank.cli("routes", "--strict").exit_code == 0


@pytest.mark.parametrize("field", ["csrf_token", "another_name"])
def test_under_flask_wtf(make_bank, field):
    flask_wtf = pytest.importorskip("flask_wtf")
    desk = Desk(make_bank(WTF_CSRF_FIELD_NAME=field))
    flask_wtf.CSRFProtect(desk.bank.app)
    case = desk.fail_task()
    assert desk.post(case, desk.form(case, "discard") | {field: ""}).status_code == 400
    assert "Discarded by Olga" in words(desk.act(case, "discard"))
    assert "No record" in words(desk.search("ann"))


def test_two_apps_keep_their_own_cases_operators_and_prefixes(bank, tmp_path):
    other_bank = Bank(f"sqlite:///{tmp_path}/other.db")
    one, other = Desk(bank, root="/a/b"), Desk(other_bank, lambda: "Piet", root="/ops")
    case = one.open_case()
    assert other.get(case).status_code == 404
    assert "Freed by Piet" in words(other.act(other.open_case(), "free"))
    assert link(one.get("/cases"), "POST /pay") == "/a/b" + case
    behind_a_proxy = one.client.get("/a/b/", base_url="http://localhost/app")
    assert 'href="/app/a/b/console.css"' in behind_a_proxy.text
    other_bank.close()


def test_the_apps_error_handlers_do_not_take_our_pages(bank):
    for caught in (400, 403, 500, Exception):
        bank.app.register_error_handler(caught, lambda _: ("the app's", 418))
    assert Desk(bank).get("/cases?since=x").status_code == 400


def test_an_app_with_no_tasks(bank):
    bank.app.secret_key = "only for tests"
    bank.app.register_blueprint(bank.idem.console(authorize=lambda: "Olga"))
    for path in ("", "cases", "tasks", "history"):
        assert bank.app.test_client().get(f"/idempotency/{path}").status_code == 200


def test_a_missing_table_is_explained(desk, bank):
    bank.sql("DROP TABLE idempotency_history")
    page = desk.get("/history")
    assert page.status_code == 500
    assert "table" in words(page)


@pytest.mark.parametrize("engine", [PostgreSQL, MariaDB])
def test_an_outage_gives_a_plain_503_until_it_ends(engine, tmp_path):
    if not engine.installed():
        pytest.skip(f"{engine.__name__} is not installed")
    with engine(tmp_path) as server:
        desk = Desk(Bank(server.url(server.create_database())))
        case = desk.open_case()
        form = desk.form(case, "free")
        server.stop()
        pages = [*map(desk.get, ("/", "/cases", case, "/tasks", "/history"))]
        for page in [*pages, desk.post(case, form), desk.search("ann")]:
            assert page.status_code == 503
            assert "The database is not available" in words(page)
        server.start()
        assert desk.post(case, form).status_code == 303
        desk.bank.close()
