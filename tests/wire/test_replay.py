"""What a replay holds, and what it leaves out."""

import io
from itertools import count

import pytest
import sqlalchemy as sa
from flask import (
    Response,
    after_this_request,
    has_request_context,
    request,
    send_file,
    stream_with_context,
)

from flask_idem import UsageError
from tests.support.bank import SERVERS, ignoring_result, is_replay, problem

pytestmark = pytest.mark.databases("memory")

BYTES = bytes(range(256))
RESPONSES = {
    "204": lambda: ("", 204),
    "empty object": dict,
    "custom reason": lambda: ("ok", "201 Paid"),
    "bytes": lambda: Response(BYTES, mimetype="image/png"),
    "file": lambda: send_file(io.BytesIO(BYTES * 100), download_name="receipt.bin"),
    "generator": lambda: (part for part in ("é", b"\xff", "")),
    "context": lambda: stream_with_context(request.method for _ in range(3)),
}


def lines(response):
    left_out = {"Idempotent-Replayed", "Content-Length", "Date"}
    return [header for header in response.headers if header[0] not in left_out]


@pytest.fixture(params=[None, True], ids=["default", "atomic"])
def atomic(request):
    return request.param


@pytest.mark.parametrize("kind", RESPONSES)
def test_the_same_status_headers_and_bytes(bank, kind, atomic):
    bank.route(atomic=atomic)(lambda: bank.pay() and RESPONSES[kind]())
    bank.app.post("/plain")(lambda: RESPONSES[kind]())
    plain, first, retry = (
        (response.status, response.data, lines(response))
        for response in map(bank.post, ("/plain", "/pay", "/pay"))
    )
    assert plain == first == retry
    assert bank.amounts() == [5]


def test_repeated_headers_stay_and_those_of_one_moment_caller_or_connection_go(bank):
    kept = [("Link", "<a>, <b>"), ("Link", "<c>"), ("Content-Type", "text/plain")]
    dropped = [("Date", "today"), ("Keep-Alive", "timeout=5"), ("Authentication-Info", "nonce=1")]
    dropped += [("Connection", "close, X-Hop"), ("x-hop", "1")]
    bank.route()(lambda: Response("ok", headers=kept + dropped))
    assert "X-Hop" in bank.post().headers
    assert list(bank.post().headers) == [
        *kept,
        ("Idempotent-Replayed", "true"),
        ("Content-Length", "2"),
    ]


def test_a_hooks_after_this_request_function_does_not_rework_a_replay_twice(bank):
    numbers = count()

    def rework(response):
        response.set_data(b"<" + response.get_data() + b">")
        response.headers.add("Link", "<a>")
        response.headers["Request-Id"] = next(numbers)
        return response

    bank.app.before_request(ignoring_result(lambda: after_this_request(rework)))
    bank.route()(lambda: "ok")
    answers = [bank.post() for _ in range(2)]
    seen = [(a.text, a.headers.getlist("Link"), a.headers["Request-Id"]) for a in answers]
    assert seen == [("<ok>", ["<a>"], "0"), ("<ok>", ["<a>"], "1")]


@pytest.mark.databases("sqlite", *SERVERS)
def test_a_response_at_the_limit_replays(bank):
    body = BYTES * (4 * 2**20 // len(BYTES))
    bank.route()(lambda: body)
    bank.post()
    assert (bank.post().data == body, bank.runs) == (True, 1)


@pytest.mark.parametrize("kind", ["bytes", "file", "generator", "context"])
def test_a_response_too_large_reaches_the_first_caller_and_never_runs_again(
    make_bank, kind, atomic
):
    bank = make_bank(IDEMPOTENCY_MAX_RESPONSE_BYTES=1)
    bank.route(atomic=atomic)(
        lambda: bank.pay() and (RESPONSES[kind](), 201, {"Location": "/payments/1"})
    )
    bank.app.post("/plain")(lambda: RESPONSES[kind]())
    whole = bank.post("/plain").data
    assert bank.post().data == whole
    retry = bank.post()
    assert problem(retry) == (410, "IDEMPOTENCY_RESPONSE_NOT_STORED")
    assert (retry.json["firstStatus"], retry.json["retryable"]) == (201, False)
    assert (retry.location, bank.amounts()) == ("/payments/1", [5])


@pytest.mark.databases("sqlite", *SERVERS)
@pytest.mark.parametrize("options", [{}, {"yield_per": 2}], ids=["loaded", "server-side cursor"])
def test_a_stream_of_rows_too_large_to_store_outlives_the_commit(make_bank, options):
    bank = make_bank(IDEMPOTENCY_MAX_RESPONSE_BYTES=1)

    @bank.route(atomic=True)
    def view():
        for amount in range(9):
            bank.pay(amount)
        query = bank.db.select(bank.Payment).order_by("id")
        payments = bank.session.scalars(query, execution_options=options)
        return (str(payment.amount) for payment in payments)

    assert bank.post().text == "012345678"


def test_a_stream_too_slow_is_committed_before_it_ends(bank, monkeypatch, atomic):
    limit = "PREFETCH_SECONDS" if atomic else "LONGEST_STREAM_SECONDS"
    monkeypatch.setattr(f"flask_idem.wire.streams.{limit}", -1)
    bank.route(atomic=atomic)(lambda: bank.pay() and iter("abc"))
    first = bank.post()
    assert (bank.amounts(), bank.post().status_code, first.text) == ([5], 410, "abc")


@pytest.mark.databases("mariadb")
def test_a_response_past_the_packet_limit_is_too_large(make_bank):
    bank = make_bank(IDEMPOTENCY_MAX_RESPONSE_BYTES=2**27)
    ((packet,),) = bank.sql("SELECT @@max_allowed_packet")
    bank.route()(lambda: bank.pay() and b"\0" * (packet // 2 + 1))  # Escaping doubles it.
    assert [bank.post().status_code for _ in range(2)] == [200, 410]


def test_with_atomic_true_a_stream_runs_inside_the_transaction(bank):
    @bank.route(atomic=True)
    @stream_with_context
    def view():
        yield str(bank.pay())
        if bank.runs == 1:
            raise LookupError
        if bank.runs == 2:
            bank.add()

    with pytest.raises(LookupError):
        bank.post()
    with pytest.raises(UsageError, match="uncommitted"):
        bank.post()
    bank.post().close()
    assert is_replay(bank.post())
    assert bank.amounts() == [5]


@pytest.mark.parametrize("mishap", ["completion fails", "hook raises", "hook replaces"])
def test_a_half_read_stream_that_is_not_sent_leaves_no_context_behind(make_bank, mishap, atomic):
    bank = make_bank(IDEMPOTENCY_MAX_RESPONSE_BYTES=1, TESTING=False)

    @bank.route(atomic=atomic)
    @stream_with_context
    def view():
        if mishap == "completion fails":
            bank.add()
        yield from "abc"

    if mishap != "completion fails":
        bank.app.after_request(lambda _: 1 / 0 if mishap == "hook raises" else Response())
    bank.post().close()
    assert not has_request_context()


def test_a_captured_file_is_closed(bank):
    file = io.BytesIO(BYTES)
    bank.route()(lambda: send_file(file, "image/png"))
    bank.post().close()
    assert file.closed


@pytest.mark.databases("mariadb")
@pytest.mark.filterwarnings("ignore:Previous unbuffered")
def test_an_export_too_large_to_store_is_sent_whole(make_bank):
    bank = make_bank(IDEMPOTENCY_MAX_RESPONSE_BYTES=2000)
    bank.sql("INSERT INTO payment (amount) VALUES " + ", ".join(["(1000)"] * 3000))

    def view():
        rows = sa.select(bank.Payment.amount).execution_options(yield_per=50)
        for amount in bank.session.scalars(rows):
            yield f"{amount}\n"

    bank.route()(lambda: stream_with_context(view()))
    bank.plain_route()(lambda: stream_with_context(view()))
    assert [bank.post(path).text.count("\n") for path in ("/plain", "/pay")] == [3000, 3000]
