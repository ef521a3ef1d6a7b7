"""The manual's examples of plain SQLAlchemy and of tenants, as they are printed."""

import pytest
import sqlalchemy as sa

from tests.docs.recipes import first_block
from tests.support.bank import is_replay

HEADERS = {"X-API-Key": "demo", "Idempotency-Key": "first"}


def run(source):
    names = {"__name__": __name__}
    exec(source, names)
    return names


def pay(names, path="/payments"):
    response = names["app"].test_client().post(path, json={"amount": 5}, headers=HEADERS)
    return response.get_data() and (response.status_code, is_replay(response))


def on_the_readmes_app(heading, url):
    readme = first_block("README.md", "flask_idem").replace("sqlite:///bank.db", url)
    return readme + first_block("docs/databases.md", heading)


def test_plain_sqlalchemy(tmp_path):
    source = first_block("docs/quickstart.md", "Plain SQLAlchemy")
    names = run(source.replace("bank.db", f"{tmp_path}/bank.db"))
    assert [pay(names), pay(names)] == [(201, False), (201, True)]
    with names["Session"]() as session:
        assert session.query(names["Payment"]).count() == 1
    names["idem"].close(names["app"])


@pytest.mark.databases("postgresql")
def test_a_schema_for_each_tenant(database_url):
    names = run(on_the_readmes_app("Schemas", database_url))
    engine = sa.create_engine(database_url, poolclass=sa.NullPool, isolation_level="AUTOCOMMIT")
    with engine.connect() as connection:
        connection.exec_driver_sql("CREATE SCHEMA acme")
        connection.exec_driver_sql("CREATE TABLE acme.payment (id serial, amount int)")
        assert [pay(names), pay(names)] == [(201, False), (201, True)]
        counts = "SELECT (SELECT count(*) FROM acme.payment), (SELECT count(*) FROM payment)"
        assert connection.exec_driver_sql(counts).one() == (1, 0)
    names["idem"].close(names["app"])


def test_a_database_for_each_tenant(tmp_path):
    source = on_the_readmes_app("Databases", "sqlite://")
    names = run(source.replace("sqlite:///{tenant}", f"sqlite:///{tmp_path}/{{tenant}}"))
    answers = [pay(names, f"/{tenant}/payments") for tenant in ("acme", "globex", "acme")]
    assert answers == [(201, False), (201, False), (201, True)]
    for app in names["tenants"].values():
        names["idem"].close(app)
