import subprocess
import sys

import pytest
import sqlalchemy as sa

from tests.support.bank import is_replay

APP = """
from flask import Flask
from flask_migrate import Migrate
from flask_sqlalchemy import SQLAlchemy
from flask_idem import Idempotency

app = Flask(__name__)
app.config["SQLALCHEMY_DATABASE_URI"] = {url!r}
db = SQLAlchemy(app)
Migrate(app, db)
Idempotency(db, scope=str, app=app)
"""


def schema(engine):
    inspector = sa.inspect(engine)
    return repr(
        [
            describe(table)
            for table in ("idempotency_records", "idempotency_reservations")
            for describe in (
                inspector.get_columns,
                inspector.get_pk_constraint,
                inspector.get_indexes,
            )
        ]
    )


@pytest.mark.databases("sqlite", "postgresql", "mariadb")
def test_flask_migrate_makes_the_same_tables_as_create_all(make_bank, database_url, tmp_path):
    (tmp_path / "app.py").write_text(APP.format(url=database_url))
    for command in ("init", "migrate", "upgrade", "check"):
        flask = [sys.executable, "-m", "flask", "db", command]
        printed = subprocess.check_output(flask, cwd=tmp_path, stderr=subprocess.STDOUT, timeout=60)
    assert b"No new upgrade operations detected" in printed
    (migration,) = (path.read_text() for path in tmp_path.glob("migrations/versions/*.py"))
    assert "flask_idem" not in migration
    assert "pk_idempotency_records" in migration

    bank = make_bank()
    bank.route()(bank.pay)
    assert [is_replay(bank.post()) for _ in range(2)] == [False, True]
    migrated = schema(bank.engine)
    bank.db.metadata.drop_all(bank.engine)
    bank.db.metadata.create_all(bank.engine)
    assert schema(bank.engine) == migrated
