"""Each stated limit, from just under it to far past it, in a process with caps of its own."""

import json
from functools import partial, wraps
from io import BytesIO
from itertools import product, repeat
from pathlib import Path

import pytest
from flask import Response, request

from flask_idem import UsageError, idempotent
from flask_idem.policies import BUILT_IN, DEFAULT, FORM, OPERATOR, STRIPE, TANITAR, WALLET
from flask_idem.wire.forms import BROWSER_COOKIE
from tests.faults.capped import JSON, MIB, serve
from tests.support.bank import KEY

pytestmark = [
    pytest.mark.databases("memory"),
    pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="/proc is not mounted"),
]
thorough = pytest.mark.thorough

URLENCODED, MULTIPART = "application/x-www-form-urlencoded", "multipart/form-data; boundary=b"
CHUNKED = {"CONTENT_LENGTH": "", "wsgi.input_terminated": True}
#: What malloc may keep of memory that has been freed.
SLACK = 4 * MIB


# JSON of every shape


def filled(opening, item, closing, separator=",", encoding="utf-8"):
    """A body of exactly the size asked for, with as many items as fit. `#` is an item's number."""

    def width(text):
        return len(text.encode(encoding))

    def make(size):
        head, tail = '{"operationId":"one","data":' + opening, closing + "}"
        room = size - width(head + tail)
        number = room // width(item.replace("#", "1000000") + separator)
        numbered = (item.replace("#", str(n)) for n in range(1_000_000, 1_000_000 + number))
        text = head + separator.join(numbered if "#" in item else [item] * number) + tail
        return (text + " " * ((size - width(text)) // width(" "))).encode(encoding)

    return make


def array(item, **options):
    return filled("[", item, "]", **options)


def string(text, **options):
    return filled('"', text, '"', separator="", **options)


SHAPES = {
    "records": array('{"sku": "item-#", "price": 12.5, "tags": ["a", "b"], "gift": false}'),
    "zeros": array("0"),
    "tiny floats": array("0.5"),
    "distinct floats": array("#e1"),
    "long floats": array("0." + "1" * 1000),
    "points": array("[0.#,1.#]"),
    "empty lists": array("[]"),
    "nested lists": array("[" * 98 + "]" * 98),
    "deep and wide": filled("[" * 98, "1.5", "]" * 98),
    "deep objects": array('{"a":' * 98 + "0" + "}" * 98),
    "tiny objects": array('{"a":0}'),
    "non-ASCII names": array('{"é":0}'),
    "long names": array('{"' + "n" * 200 + '":0}'),
    "one huge name": filled('{"' + "n" * (MIB // 2) + '":[', '{"a":0}', "]}"),
    "one object": filled("{", '"#":0', "}"),
    "one object of floats": filled("{", '"é#":#.5', "}"),
    "one object of objects": filled("{", '"#":{"a":0.5}', "}"),
    "duplicate members": filled("{", '"a":0.5', "}"),
    "ignored members": array('{"trace":#}'),
    "short strings": array('"ab"'),
    "long strings": array('"' + "x" * 100_000 + '"'),
    "structure in strings": array('"[,\\",{"'),
    "one string": string("x"),
    "one string of escapes": string('\\"\\\\\\n'),
    "one string of code points": string("\\u00e9"),
    "one string of backslashes": string("\\\\"),
    "one string of structure": string('[,\\"{'),
    "one string of accents": string("é"),
    "one string of emoji": string("x😀"),
    "UTF-16 string": string("漢", encoding="utf-16-le"),
    "UTF-16 floats": array("#.5", encoding="utf-16-le"),
    "UTF-32 string": string("x", encoding="utf-32-be"),
    "white space": filled("[", " ", "]", separator=""),
    "NaN at the end": filled("[", "#.5", ",NaN]"),
    "malformed": filled("", '[""]', "", separator=""),
}
GUARDS = {"header": {}, "ignore": {"ignore": ["trace", "$.data.b"]}, "WALLET": {"policy": WALLET}}


def assert_peaks_near_the_unprotected_view(body, guards):
    allowed = 1.2 * serve(body).growth + SLACK
    served = {name: serve(body, guard=GUARDS[name]) for name in guards}
    assert {name: s.growth for name, s in served.items() if s.growth > allowed} == {}
    return {s.status for s in served.values()}


@pytest.mark.parametrize(("shape", "guard"), [("distinct floats", "WALLET"), ("points", "ignore")])
def test_json_peaks_near_the_unprotected_view(shape, guard):
    assert assert_peaks_near_the_unprotected_view(SHAPES[shape](2 * MIB), [guard]) == {200}


@thorough
@pytest.mark.parametrize("shape", SHAPES)
def test_json_at_the_size_limit_peaks_near_the_unprotected_view(shape):
    statuses = assert_peaks_near_the_unprotected_view(SHAPES[shape](16 * MIB), GUARDS)
    assert statuses == ({200, 400} if shape == "malformed" else {200})  # It has no key for WALLET.


def test_a_long_name_is_not_copied_for_each_member_beneath_it():
    body = json.dumps({"n" * MIB: [{number: [] for number in range(200)}] * 2}).encode()
    served = serve(body, guard=GUARDS["ignore"])
    assert (served.status, served.growth < 32 * MIB) == (200, True)


# Past a limit


@pytest.mark.parametrize("guard", ["header", pytest.param("WALLET", marks=thorough)])
@pytest.mark.parametrize("setting", ["IDEMPOTENCY_MAX_JSON_BYTES", "MAX_CONTENT_LENGTH"])
@pytest.mark.parametrize("environ", [{}, CHUNKED], ids=["declared", "chunked"])
@pytest.mark.parametrize(
    "size", [*(pytest.param(MIB + more, marks=thorough) for more in (-1, 0, 1)), 8 * MIB]
)
def test_a_body_is_read_no_further_than_its_limit(guard, setting, environ, size):
    body = SHAPES["white space"](size)
    served = serve(body, guard=GUARDS[guard], config={setting: MIB}, **environ)
    assert served.status == (200 if size <= MIB else 413)
    if size > MIB:
        assert served.bytes_read <= (1.25 * MIB if environ else 0)


@thorough
@pytest.mark.parametrize("size", [16 * MIB + 1, 256 * MIB])
def test_json_past_the_default_limit_is_not_held_in_memory(size):
    served = serve(b" " * size, guard={}, **CHUNKED)
    assert (served.status, served.growth < SLACK, served.bytes_read < 17 * MIB) == (413, True, True)


@thorough
@pytest.mark.parametrize("guard", GUARDS)
@pytest.mark.parametrize("opening", ["[", '{"a":', "[0,"])
@pytest.mark.parametrize("depth", [99, 100, 101, 2_000_000])
def test_depth_is_counted_across_a_large_body(guard, opening, depth):
    nested = opening * (depth - 1) + '"' + "[" * MIB + '"' + ("]}"["{" in opening]) * (depth - 1)
    served = serve(b'{"operationId":1,"a":%b}' % nested.encode(), guard=GUARDS[guard])
    assert (served.status, served.growth < 16 * MIB) == (200 if depth <= 100 else 400, True)


@pytest.mark.parametrize("start", [b"[", b"[NaN," + b"0," * 100_000], ids=["JSON", "NaN"])
def test_a_key_is_not_sought_in_json_that_is_too_deep(bank, start):
    bank.route(policy=WALLET)(bank.pay)
    refusal = bank.post(data=b'{"a":' + start + b"[" * 100_000, content_type=JSON)
    assert (refusal.status_code, refusal.json["code"]) == (400, "IDEMPOTENCY_BODY_INVALID")


@pytest.mark.parametrize(
    ("policy", "longest"),
    [(DEFAULT, 255), (STRIPE, 255), (FORM, 255), (OPERATOR, 64), (TANITAR, 256), (WALLET, 256)],
    ids=lambda value: getattr(value, "name", ""),
)
def test_the_length_of_a_key(bank, policy, longest):
    bank.route(policy=policy)(bank.pay)
    lengths = longest - 1, longest, longest + 1, MIB
    statuses = [send(bank, policy, "k" * length)[0].status_code for length in lengths]
    assert statuses == [201, 201, 400, 400]


def send(bank, policy, key=KEY, caller="ann"):
    """The answer, and whether any of the body was read."""
    body = f"idempotency_key={key}" if policy is FORM else json.dumps({"operationId": key})
    client, stream = bank.app.test_client(), BytesIO(body.encode())
    if caller:
        client.set_cookie(BROWSER_COOKIE, caller * 8)
    answer = client.post(
        "/pay",
        headers={"Idempotency-Key": key, "Caller": caller},
        input_stream=stream,
        content_type=URLENCODED if policy is FORM else JSON,
    )
    return answer, stream.tell() > 0


# Forms


def parts(count, name=b"a"):
    part = b'--b\r\nContent-Disposition: form-data; name="%b"\r\n\r\n\r\n' % name
    return part * count + b"--b--\r\n"


def ignore_the_body():
    return {}


@thorough
@pytest.mark.parametrize("guard", [{"ignore": ["b"]}, {"policy": FORM, "required": False}])
@pytest.mark.parametrize(
    ("content_type", "make", "mebibytes"),
    [
        (URLENCODED, lambda: b"idempotency_key=k&a=" + b"%41" * (2 * MIB // 3 - 7), 32),
        (URLENCODED, lambda: b"idempotency_key=k&" + b"a&" * (MIB - 9), 32),
        (URLENCODED, lambda: b"idempotency_key=k&" + b"a&" * 32 * MIB, 8),
        (MULTIPART, lambda: parts(100_000), 32),
        (MULTIPART, lambda: parts(1_000_000), 32),
        (MULTIPART, lambda: parts(16, b"n" * (MIB // 2)), 24),
        (MULTIPART, lambda: parts(1, b"n" * 64 * MIB), 8),
    ],
    ids=["escapes", "fields", "far past", "parts", "far more parts", "names", "one name"],
)
def test_a_form_takes_bounded_memory(guard, content_type, make, mebibytes):
    cookie = f"{BROWSER_COOKIE}={'b' * 22}"
    served = serve(make(), content_type, view=ignore_the_body, guard=guard, HTTP_COOKIE=cookie)
    assert served.status == 200
    assert served.growth < mebibytes * MIB


@pytest.mark.parametrize(("size", "status"), [(2 * MIB, 200), (2 * MIB + 1, 422)])
def test_a_url_encoded_form_past_its_limit_is_compared_by_bytes(bank, size, status):
    bank.route()(ignore_the_body)
    long = b"b=" + b"x" * (size - 6)
    assert bank.post(data=b"a=1&" + long, content_type=URLENCODED).status_code == 200
    assert bank.post(data=long + b"&a=1", content_type=URLENCODED).status_code == status


@thorough
@pytest.mark.parametrize(("count", "status"), [(100_000, 200), (100_001, 422)])
def test_a_multipart_form_past_its_limit_is_compared_by_bytes(bank, count, status):
    bank.route()(ignore_the_body)
    assert bank.post(data=parts(count), content_type=MULTIPART).status_code == 200
    assert bank.post(data=b"\r\n" + parts(count), content_type=MULTIPART).status_code == status


# Responses and tasks


def respond(size, *, is_streamed):
    chunks = [*repeat(bytes(MIB), size // MIB), bytes(size % MIB)]
    return Response(iter(chunks) if is_streamed else b"".join(chunks))


@thorough
@pytest.mark.parametrize("guard", [{}, {"atomic": True}])
@pytest.mark.parametrize(
    ("size", "is_streamed"),
    [*product([4 * MIB - 1, 4 * MIB, 4 * MIB + 1], [False, True]), (4096 * MIB, True)],
)
def test_the_size_of_a_response(guard, size, is_streamed):
    retry = serve(b"{}", view=partial(respond, size, is_streamed=is_streamed), guard=guard, times=2)
    assert retry.status == (200 if size <= 4 * MIB else 410)
    assert retry.growth < 48 * MIB


def trickle():
    return Response(b"%02d" % (number % 100) for number in range(200_000))


@thorough
@pytest.mark.parametrize("guard", [{}, {"atomic": True}])
def test_a_stream_of_tiny_chunks_takes_no_more_memory_than_its_bytes(guard):
    served = serve(b"{}", view=trickle, guard=guard)
    assert (served.status, served.growth < SLACK) == (200, True)


def respond_with(shape):
    body = b'{"secret":"shown once",' + SHAPES[shape](4 * MIB - 32)[1:]
    return Response(body, content_type=JSON)


@thorough
@pytest.mark.parametrize("shape", ["tiny floats", "tiny objects", "one huge name", "one string"])
@pytest.mark.parametrize(
    ("guard", "mebibytes"), [({"policy": WALLET}, 48), ({"secrets": ["secret"]}, 192)]
)
def test_a_response_that_is_rewritten_takes_bounded_memory(shape, guard, mebibytes):
    retry = serve(b'{"operationId":1}', view=partial(respond_with, shape), guard=guard, times=2)
    assert retry.status == 200
    assert retry.growth < mebibytes * MIB


def respond_with_addresses():
    people = [{"email": f"{n}@example.com", "at": "host.example.com"} for n in range(75_000)]
    return {"people": people}


@thorough
def test_secrets_that_end_alike_are_sought_in_one_pass():
    # One pass for each would meet the cap on time.
    retry = serve(b"{}", view=respond_with_addresses, guard={"secrets": ["email"]}, times=2)
    assert retry.status == 200


def test_the_size_and_depth_of_a_tasks_arguments(bank):
    @bank.task
    def take(value):
        pass

    deep = []
    for _ in range(100_000):
        deep = [deep]
    room = MIB - len(json.dumps([[""], {}]))
    with bank.app.app_context():
        take.defer("x" * room)
        for value, cause in [("x" * (room + 1), "are over"), (deep, "must be JSON")]:
            with pytest.raises(UsageError, match=cause):
                take.defer(value)
        bank.session.commit()
    assert bank.work() == (1, 0)


# Strangers


@pytest.mark.parametrize(
    ("guard", "check", "required"),
    [
        ("protect", "hook", True),
        ("protect", "hook", False),
        ("protect", "decorator", True),
        ("protect", "decorator", False),
        ("idempotent", "hook", True),
        ("idempotent", "hook", False),
        ("idempotent", "decorator", True),
        ("idempotent", "decorator", False),
    ],
)
@pytest.mark.parametrize("policy", BUILT_IN.values(), ids=BUILT_IN)
def test_no_body_is_read_for_a_caller_who_is_turned_away(bank, policy, guard, check, required):
    def authenticate():
        return None if request.headers["Caller"] else ("Who are you?", status)

    def authenticated(view):
        return wraps(view)(lambda: authenticate() or view())

    def view():
        return bank.pay()

    if guard == "idempotent":
        view = idempotent(policy=policy, required=required)(view)
    if check == "hook":
        bank.app.before_request(authenticate)
    bank.app.post("/pay")(authenticated(view) if check == "decorator" else view)
    if guard == "protect":
        bank.idem.protect(bank.app, policy=policy, required=required)

    for status in (302, 401, 403, 404):
        answer, was_read = send(bank, policy, caller="")
        assert (answer.status_code, was_read) == (status, False)
    assert send(bank, policy)[0].status_code == 201


def test_a_decorator_may_write_only_if_the_body_has_no_key(bank):
    def writing(view):
        return wraps(view)(lambda: bank.pay(1) and view())

    bank.app.post("/pay")(writing(lambda: bank.pay()))
    bank.idem.protect(bank.app, policy=WALLET, required=False)
    with pytest.raises(UsageError, match="A decorator of this view writes"):
        bank.post(json={"operationId": "a"})
    assert (bank.post(json={}).status_code, bank.amounts()) == (201, [1, 5])


@pytest.mark.parametrize("policy", [p for p in BUILT_IN if p != "FORM"])
def test_no_body_is_read_for_a_caller_whom_scope_does_not_know(bank, policy):
    bank.route(policy=BUILT_IN[policy], required=True)(bank.pay)
    answer, was_read = send(bank, BUILT_IN[policy], caller="")
    assert (answer.status_code, was_read) == (401, False)
