"""Each cell of the table in docs/policies.md."""

import dataclasses
import uuid
from datetime import timedelta
from typing import get_args

import pytest
import sqlalchemy as sa
from flask import abort, request
from werkzeug.exceptions import HTTPException

from flask_idem import IdempotencyError, UsageError, policies
from flask_idem.errors import Reason
from flask_idem.policies import DEFAULT, OPERATOR, STRIPE, TANITAR, WALLET
from tests.support.bank import KEY, Gate, is_replay, problem
from tests.support.processes import free_port

pytestmark = [pytest.mark.any_session, pytest.mark.databases("sqlite")]

HOUR = 3_600_000
DAY = 24 * HOUR


def each(**cells):
    values = [(policies.BUILT_IN[name], cell) for name, cell in cells.items()]
    return pytest.mark.parametrize(("policy", "cell"), values, ids=list(cells))


def send(bank, policy, key=KEY, amount=5, **options):
    if policy is WALLET:
        body = {"amount": amount} | ({} if key is None else {"operationId": key})
        return bank.post(key=None, json=body, **options)
    return bank.post(key=key, json={"amount": amount}, **options)


def retention(bank):
    return bank.sql("SELECT expires_at - written_at FROM idempotency_records")[0][0]


@each(
    DEFAULT=["k", "K", "a b", "~" * 255, '"a,b"', r'"q\"\\"'],
    OPERATOR=[str(uuid.UUID(int=1)), "a" * 16, "A" * 16, "_-9" * 21 + "z"],
    TANITAR=["k", "K", "a.b_c:d-e", "9" * 256],
    WALLET=["k", "K", "k ", "ü\n,", "é" * 256, 7, -1, 2**70],
    STRIPE=["k", "K", '"k"', ("é" * 255).encode().decode("latin-1")],
)
def test_well_formed_keys_are_distinct_and_replay(bank, policy, cell):
    bank.route(policy=policy)(bank.pay)
    for key in cell:
        assert [is_replay(send(bank, policy, key)) for _ in range(2)] == [False, True]
    assert len(bank.amounts()) == len(cell)


@each(
    DEFAULT=("IDEMPOTENCY_KEY_INVALID", ["", '""', "x" * 256, "é", "a\tb", '"open', r'"\n"']),
    OPERATOR=("IDEMPOTENCY_KEY_REQUIRED", ["", "a" * 15, "a" * 65, "a." * 9, f'"{KEY}"']),
    TANITAR=("ACCESS_IDEMPOTENCY_INVALID", ["", "a b", "a/b", "x" * 257]),
    WALLET=("IDEMPOTENCY_KEY_INVALID", ["", "x" * 257, 1.5, True, ["k"], {}]),
    STRIPE=("idempotency_key_invalid", ["", "x" * 256]),
)
def test_malformed_keys(bank, policy, cell):
    bank.route(policy=policy)(bank.pay)
    code, keys = cell
    answers = [send(bank, policy, key) for key in keys]
    if policy is not WALLET:
        answers.append(send(bank, policy, headers=[("Idempotency-Key", KEY)]))
    assert {problem(answer) for answer in answers} == {(400, code)}
    assert (bank.runs, bank.stored_bytes()) == (0, b"")


@each(
    DEFAULT="IDEMPOTENCY_KEY_REQUIRED",
    OPERATOR="IDEMPOTENCY_KEY_REQUIRED",
    TANITAR="ACCESS_IDEMPOTENCY_REQUIRED",
    WALLET="IDEMPOTENCY_KEY_REQUIRED",
)
def test_missing_keys(bank, policy, cell):
    bank.route(policy=policy)(bank.pay)
    assert problem(send(bank, policy, None)) == (400, cell)
    assert bank.runs == 0


@pytest.mark.parametrize("options", [{"policy": STRIPE}, {"required": False}])
def test_where_the_key_is_optional_keyless_requests_each_run(bank, options):
    bank.route(**options)(bank.pay)
    assert [bank.post(key=None).json for _ in range(2)] == [{"id": 1}, {"id": 2}]
    assert [bank.post().json for _ in range(2)] == [{"id": 3}, {"id": 3}]


def test_with_no_key_an_outage_does_not_invite_a_retry(make_bank):
    bank = make_bank(TESTING=False)

    @bank.route(policy=STRIPE)
    def view():
        raise sa.exc.TimeoutError

    assert [bank.post(key=key).status_code for key in (KEY, None)] == [503, 500]


def test_quoting_spacing_and_header_case_do_not_change_a_key(bank):
    bank.route()(bank.pay)
    bank.post(key='a"b')
    for name, value in [("Idempotency-Key", r'"a\"b"'), ("IDEMPOTENCY-KEY", ' a"b\t')]:
        assert is_replay(bank.post(key=None, headers=[(name, value)]))


def test_the_parameters_of_a_structured_field_are_no_part_of_the_key(bank):
    bank.route()(bank.pay)
    bank.post(key="abc")
    values = ["1", "-1.5", r'"a;b,\""', "a/b:c", ":YWJj:", "?0", "@1700000000", '%"f%c3%bc"']
    for parameters in [";v", "; *a.b-c_1;w=2", *(f";v={value}" for value in values)]:
        assert is_replay(bank.post(key=f'"abc"{parameters}')), parameters
    for rest in [";", ";V=1", " ;v=1", ";v=", ";v =1", ';v="open', ';v=1, "abd"']:
        assert problem(bank.post(key=f'"abc"{rest}')) == (400, "IDEMPOTENCY_KEY_INVALID"), rest
    assert not is_replay(bank.post(key="abc;v=1"))


def test_tanitar_ignores_the_header_where_no_key_is_required(bank):
    bank.route(policy=TANITAR, required=False)(bank.pay)
    assert [bank.post(key=key).status_code for key in (KEY, KEY, "not a key")] == [201] * 3
    assert len(bank.amounts()) == 3


@each(
    DEFAULT=[(409, "IDEMPOTENCY_KEY_IN_PROGRESS"), (422, "IDEMPOTENCY_KEY_REUSED")],
    OPERATOR=[(409, "IDEMPOTENCY_KEY_IN_PROGRESS"), (422, "IDEMPOTENCY_KEY_REUSED")],
    TANITAR=[(409, "ACCESS_IDEMPOTENCY_IN_PROGRESS"), (409, "ACCESS_REPLAYED")],
    WALLET=[(503, "IDEMPOTENCY_KEY_IN_PROGRESS"), (409, "IDEMPOTENCY_CONFLICT")],
    STRIPE=[(409, "idempotency_key_in_use"), (400, "idempotency_key_reused")],
)
def test_duplicates_and_other_requests_while_running_and_when_done(bank, policy, cell):
    gate = Gate()
    shorter = {"wait": timedelta(milliseconds=50)} if policy.wait else {}
    bank.route(policy=policy, **shorter)(lambda: [bank.pay(), gate.wait()][0])
    with gate.holding(lambda: send(bank, policy)):
        running, other = send(bank, policy), send(bank, policy, amount=6)
    assert [problem(running), problem(other)] == cell
    assert problem(send(bank, policy, amount=6)) == cell[1]
    assert bank.amounts() == [5]
    assert (running.headers["Retry-After"], other.headers.get("Retry-After")) == ("1", None)
    if policy is STRIPE:
        assert other.json["error"]["type"] == "idempotency_error"
        assert [r.headers["Stripe-Should-Retry"] for r in (running, other)] == ["true", "false"]
    else:
        assert running.content_type == "application/problem+json"
        assert (running.json["retryable"], other.json["retryable"]) == (True, False)


@each(
    DEFAULT="IDEMPOTENCY_STORE_UNAVAILABLE",
    OPERATOR="IDEMPOTENCY_STORE_UNAVAILABLE",
    TANITAR="ACCESS_STATE_UNAVAILABLE",
    WALLET="IDEMPOTENCY_STORE_UNAVAILABLE",
    STRIPE="idempotency_store_unavailable",
)
@pytest.mark.parametrize("scheme", ["postgresql+psycopg", "postgresql+psycopg2", "mysql+pymysql"])
def test_an_unreachable_store(make_bank, policy, cell, scheme):
    nobody = f"{scheme}://app@127.0.0.1:{free_port()}/app"
    bank = make_bank(SQLALCHEMY_DATABASE_URI=nobody, create_tables=False)
    bank.route(policy=policy)(bank.pay)
    assert problem(send(bank, policy)) == (503, cell)
    bank.app.before_request_funcs[None].append(lambda: bank.Payment.query.first())
    assert problem(send(bank, policy)) == (503, cell)
    assert bank.runs == 0


@each(DEFAULT=[], OPERATOR=[], TANITAR=[], STRIPE=[], WALLET=[400, 404, 409, 422])
def test_which_failures_are_outcomes(bank, policy, cell):
    bank.route(policy=policy)(lambda: abort(request.json["amount"]))
    statuses = [400, 401, 403, 404, 408, 409, 422, 429, 500, 503]
    retries = [[send(bank, policy, f"{KEY}{s}", s) for _ in range(2)][1] for s in statuses]
    assert [retry.status_code for retry in retries] == statuses
    assert [retry.status_code for retry in retries if is_replay(retry)] == cell


@pytest.mark.parametrize("policy", [DEFAULT, OPERATOR, TANITAR, STRIPE], ids=lambda p: p.name)
def test_a_refusal_after_a_committed_write_is_stored_whatever_the_policy_says(bank, policy):
    bank.route(policy=policy)(lambda: [bank.pay(), abort(404)])
    retry = [send(bank, policy) for _ in range(2)][1]
    assert (retry.status_code, is_replay(retry), bank.amounts()) == (404, True, [5])


@each(OPERATOR=4, TANITAR=4, WALLET=3)
@pytest.mark.parametrize("options", [{"commit": True}, {"atomic": True, "on_refusal": "undo"}])
def test_to_the_letter_a_failure_leaves_nothing(bank, policy, cell, options):
    @bank.route(policy=policy, **options)
    def view():
        bank.add()
        bank.session.flush() if "commit" in options else bank.session.commit()
        abort(request.json["amount"])

    statuses = [404, 404, 500, 500]
    assert [send(bank, policy, f"{KEY}{s}", s).status_code for s in statuses] == statuses
    assert (bank.runs, bank.amounts()) == (cell, [])


@pytest.mark.databases("sqlite", "postgresql", "mariadb")
def test_a_wallet_refusal_commits_with_what_the_view_committed(bank):
    @bank.route(policy=WALLET)
    def view():
        bank.pay(0)
        bank.add(5)
        bank.session.flush()
        return '{"balance": 1.10, "alreadyProcessed": false}', 402, {"ETag": '"first"'}

    first, retry = send(bank, WALLET), send(bank, WALLET)
    assert (first.status_code, retry.status_code) == (402, 402)
    assert retry.data == b'{"balance":1.10,"alreadyProcessed":true}'
    assert "ETag" not in retry.headers
    assert bank.amounts() == [0]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("amount", ["1", "NaN"])
def test_the_wallet_finds_its_key_in_any_json_that_flask_reads(bank, encoding, amount):
    bank.route(policy=WALLET)(bank.pay)
    body = f'{{"operationId": "é", "amount": {amount}}}'.encode(encoding)
    answers = [bank.post(data=body, content_type="application/json").json for _ in range(2)]
    assert answers == [{"id": 1}, {"id": 1, "alreadyProcessed": True}]


@each(DEFAULT=DAY, OPERATOR=30 * DAY, TANITAR=DAY, WALLET=None, STRIPE=DAY)
@pytest.mark.databases("sqlite", "postgresql", "mariadb")
def test_how_long_outcomes_are_kept(bank, policy, cell):
    bank.route(policy=policy)(bank.pay)
    send(bank, policy)
    assert retention(bank) == cell
    lease = "SELECT l.expires_at - written_at FROM idempotency_reservations l, idempotency_records"
    assert 30_000 < bank.sql(lease)[0][0] <= 60_000


@pytest.mark.parametrize(
    ("policy", "days", "option", "kept"),
    [
        (OPERATOR, "7", {}, 30 * DAY),
        (OPERATOR, "0", {}, 30 * DAY),
        (OPERATOR, "45", {}, 45 * DAY),
        (OPERATOR, None, {"retention": timedelta(hours=1)}, 30 * DAY),
        (DEFAULT, "7", {}, 7 * DAY),
        (DEFAULT, "7", {"retention": timedelta(hours=1)}, HOUR),
        (TANITAR, "45", {}, DAY),
        (WALLET, "45", {}, None),
    ],
)
def test_changing_the_retention(make_bank, policy, days, option, kept):
    bank = make_bank(IDEMPOTENCY_KEY_RETENTION_DAYS=days)
    bank.route(policy=policy, **option)(bank.pay)
    send(bank, policy)
    assert retention(bank) == kept


@each(OPERATOR=[5, 5], WALLET=[5], TANITAR=[5])
def test_with_replay_off_keys_are_still_checked(make_bank, policy, cell):
    bank = make_bank(IDEMPOTENCY_REPLAY_ENABLED="false")
    bank.route(policy=policy)(bank.pay)
    statuses = [send(bank, policy, key).status_code for key in (None, "", KEY, KEY)]
    assert (statuses, bank.amounts()) == ([400, 400, 201, 201], cell)
    assert bank.count("records") == 2 - len(cell)


def test_the_operators_409_variant_is_one_line(make_bank):
    variant = dataclasses.replace(OPERATOR, reused=policies.Problem(409, "IDEMPOTENCY_KEY_REUSED"))
    bank = make_bank(IDEMPOTENCY_POLICY=variant)
    bank.route()(bank.pay)
    bank.post()
    assert problem(bank.post(json={})) == (409, "IDEMPOTENCY_KEY_REUSED")


def test_an_app_can_render_the_errors_its_own_way(bank):
    bank.app.register_error_handler(IdempotencyError, lambda e: (e.error_code, e.code, e.headers))
    bank.route()(bank.pay)
    assert bank.post(key=None).text == "IDEMPOTENCY_KEY_REQUIRED"


@pytest.mark.parametrize("caught", [400, HTTPException, Exception])
def test_no_other_handler_sees_our_errors(bank, caught):
    bank.app.register_error_handler(caught, lambda _: ("the app's", 418))
    bank.route()(bank.pay)
    assert problem(bank.post(key=None)) == (400, "IDEMPOTENCY_KEY_REQUIRED")


def test_the_apps_own_413_page_answers_a_body_that_is_too_large(make_bank):
    bank = make_bank(MAX_CONTENT_LENGTH=5)
    bank.app.register_error_handler(413, lambda _: ("the app's", 413))
    bank.route()(bank.pay)
    assert (bank.post().text, bank.runs) == ("the app's", 0)


def test_our_401_has_a_challenge(bank):
    bank.route()(bank.pay)
    bank.route("/own", policy=dataclasses.replace(STRIPE, challenge='Basic realm="api"'))(bank.pay)
    answers = [bank.post(caller=None), bank.post("/own", caller=None), bank.post(key=None)]
    assert [(answer.status_code, answer.headers.get("WWW-Authenticate")) for answer in answers] == [
        (401, "Bearer"),
        (401, 'Basic realm="api"'),
        (400, None),
    ]


def test_each_problem_has_a_type_of_its_own_that_leads_to_documentation(bank):
    types = {DEFAULT.error(reason, "").problem_type for reason in get_args(Reason)}
    assert len(types) == len(get_args(Reason))
    own = dataclasses.replace(
        DEFAULT,
        problem_type="https://example.com/e#{code}",
        missing=policies.Problem(400, "no key"),
    )
    bank.route()(bank.pay)
    bank.route("/own", policy=own)(bank.pay)
    assert "/draft-ietf-httpapi-idempotency-key-header-07?" in bank.post(key=None).json["type"]
    assert bank.post("/own", key=None).json["type"] == "https://example.com/e#no%20key"


@pytest.mark.parametrize("field", ["challenge", "problem_type"])
@pytest.mark.parametrize("value", ["", "two\r\nlines"])
def test_a_policy_refuses_what_cannot_be_sent(field, value):
    with pytest.raises(UsageError, match=field):
        dataclasses.replace(DEFAULT, **{field: value})


def test_a_body_that_cannot_hold_a_key_is_left_for_the_view_to_read(bank):
    bank.route(policy=policies.WALLET, required=False)(lambda: request.stream.read())
    assert bank.post(data="[1, 2]", content_type="application/json").text == "[1, 2]"
