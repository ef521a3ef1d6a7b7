"""Other extensions, and sessions that apps have shaped to their needs."""

import gzip

import flask_jwt_extended as jwt
import flask_login
import flask_session
import pytest
import sqlalchemy as sa
from flask import request, session
from flask_compress import Compress
from flask_cors import CORS
from flask_limiter import Limiter
from flask_sqlalchemy.session import Session

from flask_idem import UsageError, idempotent
from tests.support.bank import ignoring_result, is_replay

pytestmark = pytest.mark.databases("memory")


@pytest.mark.parametrize("entrance", ["decorator", "protect"])
def test_flask_login_turns_a_revoked_caller_away_from_its_replay(make_bank, entrance):
    bank = make_bank(SECRET_KEY="test")
    ann = type("User", (flask_login.UserMixin,), {"id": 1})()
    users = {"ann": ann}
    flask_login.LoginManager(bank.app).request_loader(lambda r: users.get(r.headers["Caller"]))
    scope = {"scope": lambda: flask_login.current_user.get_id()}
    guard = idempotent(**scope) if entrance == "decorator" else lambda view: view
    bank.app.post("/pay")(flask_login.login_required(guard(lambda: bank.pay())))
    if entrance == "protect":
        bank.idem.protect(bank.app, **scope)
    assert [is_replay(bank.post()) for _ in range(2)] == [False, True]
    users.clear()
    assert bank.post().status_code == 401


def test_a_refreshed_jwt_still_replays(make_bank):
    bank = make_bank(JWT_SECRET_KEY="k" * 32)
    jwt.JWTManager(bank.app)
    guard = idempotent(scope=jwt.get_jwt_identity)
    bank.app.post("/pay")(jwt.jwt_required()(guard(lambda: bank.pay())))
    with bank.app.app_context():
        tokens = [jwt.create_access_token(user) for user in ("ann", "ann", "bob")]
    answers = [bank.post(headers=[("Authorization", f"Bearer {token}")]) for token in tokens]
    assert [is_replay(answer) for answer in answers] == [False, True, False]
    assert bank.post().status_code == 401


@pytest.mark.parametrize("entrance", ["decorator", "protect"])
def test_cors_and_compression_apply_to_each_replay_afresh(bank, entrance):
    CORS(bank.app, origins=["https://a.test", "https://b.test"])
    if entrance == "protect":
        bank.idem.protect(bank.app)
        bank.app.post("/pay")(lambda: "x" * 2000)
    else:
        bank.route()(lambda: "x" * 2000)
    Compress(bank.app)
    first = bank.post(headers=[("Origin", "https://a.test"), ("Accept-Encoding", "gzip")])
    retry = bank.post(headers=[("Origin", "https://b.test")])
    assert gzip.decompress(first.data) == retry.data == b"x" * 2000
    assert (retry.access_control_allow_origin, is_replay(retry)) == ("https://b.test", True)


@pytest.mark.parametrize("where", ["default", "decorator", "protect"])
def test_flask_limiter_counts_replays(bank, where):
    bank.idem.protect(bank.app)
    defaults = ["2/hour"] if where == "default" else []
    limiter = Limiter(lambda: "ann", app=bank.app, storage_uri="memory://", default_limits=defaults)
    view = idempotent(bank.pay) if where == "decorator" else bank.pay
    bank.app.post("/pay")(view if defaults else limiter.limit("2/hour")(view))
    assert [bank.post().status_code for _ in range(3)] == [201, 201, 429]
    assert bank.amounts() == [5]


@pytest.mark.databases("postgresql", "psycopg2")
@pytest.mark.parametrize("atomic", [None, True, False])
def test_row_level_security_set_up_before_the_view(bank, atomic):
    role = bank.engine.url.database
    bank.sql(
        f"CREATE ROLE {role}; GRANT ALL ON ALL TABLES IN SCHEMA public TO {role};"
        f" GRANT ALL ON ALL SEQUENCES IN SCHEMA public TO {role};"
        " ALTER TABLE payment ENABLE ROW LEVEL SECURITY;"
        " CREATE POLICY mine ON payment USING (amount = current_setting('app.tenant')::int);"
        " INSERT INTO payment (amount) VALUES (1), (5)"
    )
    set_up = sa.text(f"SET LOCAL ROLE {role}; SET LOCAL app.tenant = 5")
    bank.app.before_request(ignoring_result(lambda: bank.session.execute(set_up)))

    @bank.route(atomic=atomic)
    def view():
        bank.add()
        visible = bank.session.scalars(sa.select(bank.Payment.amount)).all()
        bank.session.commit()
        return visible

    assert bank.post().json == bank.post().json == [5, 5]


@pytest.mark.databases("postgresql", "psycopg2")
def test_a_search_path_for_each_tenant(bank):
    bank.sql("CREATE SCHEMA ann")
    with bank.engine.begin() as connection:
        connection.execute(sa.text("SET LOCAL search_path = ann"))
        bank.db.metadata.create_all(connection)
    choose = sa.text("SET LOCAL search_path = ann")
    bank.app.before_request(ignoring_result(lambda: bank.session.execute(choose)))
    bank.route()(lambda: bank.add() and (bank.session.commit() or {}))
    assert [is_replay(bank.post()) for _ in range(2)] == [False, True]
    assert (bank.sql("SELECT amount FROM ann.payment"), bank.runs) == ([(5,)], 1)


@pytest.mark.databases("postgresql")
def test_our_pool_connects_as_the_apps_does_whenever_its_listeners_are_added(make_bank):
    bank = make_bank(create_tables=False)
    bank.sql("CREATE SCHEMA app")
    bank.engine.dispose()
    choose = lambda raw, _: raw.execute("SET search_path = app") and raw.commit()  # noqa: E731
    sa.event.listen(bank.engine, "connect", choose)
    bank.db.metadata.create_all(bank.engine)
    bank.route()(bank.pay)
    assert [is_replay(bank.post()) for _ in range(2)] == [False, True]


class RoutingSession(Session):
    def get_bind(self, mapper=None, clause=None, **options):
        writes = self._flushing or isinstance(clause, sa.UpdateBase)
        return self._db.engines[None if writes else "replica"]


@pytest.mark.databases("sqlite", "postgresql", "mariadb")
@pytest.mark.parametrize(("atomic", "rows_seen"), [(None, 0), (True, 1)])
def test_a_session_that_reads_from_a_replica(make_bank, tmp_path, atomic, rows_seen):
    bank = make_bank(
        session_options={"class_": RoutingSession},
        SQLALCHEMY_BINDS={"replica": f"sqlite:///{tmp_path}/far_behind.db"},
    )
    bank.db.metadata.create_all(bank.engines["replica"])
    bank.app.get("/count")(lambda: {"rows": bank.Payment.query.count()})

    @bank.route(atomic=atomic)
    def view():
        bank.idem.once("pay", 1, dict)
        bank.add()
        bank.session.commit()
        # No replica will ever see a held commit, so only then does the read go to the primary.
        return {"rows": bank.Payment.query.count()}

    assert bank.post().json == bank.post().json == {"rows": rows_seen}
    assert (bank.amounts(), bank.post("/count", method="GET").json) == ([5], {"rows": 0})


class ShardedSession(Session):
    def get_bind(self, *args, **options):
        return self._db.engines[request.headers.get("Shard")]


@pytest.fixture
def sharded(make_bank):
    bank = make_bank(
        session_options={"class_": ShardedSession}, SQLALCHEMY_BINDS={"east": "sqlite://"}
    )
    bank.Payment.__table__.create(bank.engines["east"])
    return bank


def amounts_in_the_east(bank):
    with bank.engines["east"].connect() as connection:
        return connection.scalars(sa.select(bank.Payment.amount)).all()


def test_a_session_writes_to_its_shard_once(sharded):
    sharded.route()(sharded.pay)
    assert [is_replay(sharded.post(headers=[("Shard", "east")])) for _ in range(2)] == [False, True]
    assert (amounts_in_the_east(sharded), sharded.amounts()) == ([5], [])


def test_a_write_to_a_shard_cannot_be_held_and_is_not_redirected_to_the_primary(sharded):
    sharded.route(atomic=True)(sharded.pay)
    with pytest.raises(UsageError, match="another bind"):
        sharded.post(headers=[("Shard", "east")])
    assert amounts_in_the_east(sharded) == sharded.amounts() == []


def test_a_session_store_in_sql_frees_the_key(bank):
    bank.app.config.update(SESSION_TYPE="sqlalchemy", SESSION_SQLALCHEMY=bank.db)
    flask_session.Session(bank.app)
    bank.route()(lambda: session.update(tries=bank.runs) or ("", 400))
    assert [bank.post().status_code for _ in range(2)] == [400, 400]
    assert (bank.runs, bank.sql("SELECT count(*) FROM sessions")) == (2, [(2,)])
