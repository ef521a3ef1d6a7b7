"""Equal requests share a fingerprint, and different ones never do."""

import io
import json
import tracemalloc
from contextlib import suppress
from random import Random
from urllib.parse import quote, quote_plus

import pytest
from flask import Flask, request
from hypothesis import assume, given
from hypothesis import strategies as st
from werkzeug.datastructures import FileStorage, MultiDict
from werkzeug.test import encode_multipart

from flask_idem import policies
from flask_idem.wire import canonical_json, exact_json, json_pieces
from flask_idem.wire.body import Body
from flask_idem.wire.fingerprint import fingerprint
from flask_idem.wire.paths import Paths
from tests.support.bank import ignoring_result, is_replay, problem

pytestmark = pytest.mark.databases("memory")

JSON, FORM = "application/json", "application/x-www-form-urlencoded"
APP = Flask(__name__)
THOROUGH = pytest.mark.thorough

words = st.text(alphabet='ab&=+ %"\\[{é😀', max_size=3)
scalars = st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | words
documents = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=3)
)
fields = st.lists(st.tuples(st.text("ab é", min_size=1, max_size=2), words), min_size=1, max_size=4)


def print_of(data=b"", content_type=JSON, path="/", **options):
    with APP.test_request_context(
        path, method="POST", data=data, content_type=content_type, **options
    ) as context:
        body = Body.of(context.request, policies.DEFAULT, 2**24)
        return fingerprint(context.request, body, b"secret", vary=(), ignore=())


def shuffled(node, random):
    if isinstance(node, dict):
        return {name: shuffled(node[name], random) for name in random.sample(list(node), len(node))}
    return [shuffled(item, random) for item in node] if isinstance(node, list) else node


def encoded(pairs, escape=quote_plus):
    return "&".join(f"{escape(name)}={escape(value)}" for name, value in pairs)


def by_name(pairs):
    return MultiDict(pairs).to_dict(flat=False)


def multipart(boundary, **values):
    return {
        "data": encode_multipart(values, boundary)[1],
        "content_type": f"multipart/form-data; boundary={boundary}",
    }


def upload(content, name="a.txt"):
    return FileStorage(io.BytesIO(content), name)


@given(documents, st.randoms(), st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]))
def test_spelling_json_another_way_changes_nothing(document, random, encoding):
    other = json.dumps(shuffled(document, random), indent="\t", ensure_ascii=False)
    respelt = print_of(other.encode(encoding), "Application/JSON; charset=utf-8")
    assert respelt == print_of(json.dumps(document))


@given(documents, documents)
def test_different_json_differs(one, other):
    assume(json.dumps(one, sort_keys=True) != json.dumps(other, sort_keys=True))
    assert print_of(json.dumps(one)) != print_of(json.dumps(other))


@given(fields, fields, st.randoms())
def test_fields_are_compared_by_name_and_by_order_within_a_name(pairs, others, random):
    for candidate in (others, random.sample(pairs, len(pairs))):
        same = by_name(pairs) == by_name(candidate)
        one, other = encoded(pairs), encoded(candidate, quote)
        assert (print_of(one, FORM) == print_of(other, FORM)) == same
        assert (print_of(query_string=one) == print_of(query_string=other)) == same


@given(st.binary(max_size=6), st.binary(max_size=6), st.sampled_from([JSON, "image/png"]))
def test_other_bodies_are_compared_byte_for_byte(one, other, content_type):
    one, other = b"<" + one, b"<" + other
    assert (print_of(one, content_type) == print_of(other, content_type)) == (one == other)


@pytest.mark.parametrize(
    "bodies",
    [
        ["0.1", "0.10000000000000000001", "0.10", "1e-1", '"0.1"'],
        [str(2**64), str(2**64 + 1), "9" * 5000, "9" * 4999 + "8"],
        ["[1,2]", "[2,1]", "[NaN]", "[NaN ]", r'"\ud800"', r'"\ud801"'],
    ],
)
def test_near_misses_in_json(bodies):
    assert len({print_of(body) for body in bodies}) == len(bodies)


def test_near_misses_elsewhere():
    requests = [
        {"query_string": "a=%FF"},
        {"query_string": "a=%FE"},
        {"query_string": "a=%25FF"},
        {"path": "/a%3Fa=1"},
        {"path": "/a?a=1"},
        {"data": "a=1", "content_type": FORM, "path": "/a"},
        {"data": "broken 1", "content_type": "multipart/form-data; boundary=b"},
        {"data": "broken 2", "content_type": "multipart/form-data; boundary=b"},
        multipart("b", file=upload(b"1")),
        multipart("b", file=upload(b"2")),
        multipart("b", file=upload(b"1", "b.txt")),
        multipart("b", file=[upload(b"1"), upload(b"2")]),
        multipart("b", file=[upload(b"2"), upload(b"1")]),
        multipart("b", file="1"),
    ]
    assert len({print_of(**options) for options in requests}) == len(requests)


READERS = {
    "nothing": lambda: None,
    "form": lambda: request.form,
    "data": lambda: request.get_data(),
    "line": lambda: request.stream.readline(),
}


@pytest.mark.parametrize("reader", READERS)
def test_a_body_counts_whole_whatever_was_read_before_the_guard(bank, reader):
    bank.app.before_request(ignoring_result(READERS[reader]))
    bank.route()(
        lambda: {"seen": request.files["file"].read().decode()} if reader != "line" else {}
    )
    first = bank.post(**multipart("one", amount="5", file=upload(b"text")))
    assert first.json == ({"seen": "text"} if reader != "line" else {})
    assert is_replay(bank.post(**multipart("two", file=upload(b"text"), amount="5")))
    assert bank.post(**multipart("one", amount="6", file=upload(b"text"))).status_code == 422


@pytest.mark.parametrize("size", [10, 3 * 2**20])
@pytest.mark.parametrize("content_type", [FORM, "application/octet-stream"])
def test_the_view_can_still_stream_the_body(bank, size, content_type):
    bank.route()(lambda: {"size": sum(map(len, request.stream))})
    send = lambda end: bank.post(data=b"x" * size + end, content_type=content_type)  # noqa: E731
    assert send(b"a").json == {"size": size + 1}
    assert (is_replay(send(b"a")), send(b"b").status_code) == (True, 422)


def test_the_subdomain_counts_even_if_the_app_pops_it(make_bank):
    bank = make_bank(SERVER_NAME="bank.test")
    bank.app.subdomain_matching = True
    bank.app.url_value_preprocessor(lambda _, values: values.pop("shop"))
    bank.app.post("/pay", subdomain="<shop>")(lambda: bank.pay())
    bank.idem.protect(bank.app)
    statuses = [bank.post(json={}, subdomain=shop).status_code for shop in ("a", "a", "b")]
    assert (statuses, bank.amounts()) == ([201, 201, 422], [5])


@pytest.mark.parametrize("opening", ["[", '{"\\"]":'])
def test_json_nested_past_the_limit_is_refused(bank, opening):
    bank.route()(bank.pay)

    def nested(depth):
        text = opening * depth + '"[[[\\\\"' + ("]" if opening == "[" else "}") * depth
        return bank.post(data=text, content_type=JSON)

    assert {problem(nested(depth)) for depth in (101, 10**5)} == {(400, "IDEMPOTENCY_BODY_INVALID")}
    assert nested(100).status_code == 201


@pytest.mark.parametrize("innermost", ["[[]]", '{"a":[]}', "[{}]"])
def test_the_innermost_levels_count_towards_the_depth(innermost):
    json_pieces.whole(f"[[],{'[' * 97}{innermost}".encode())
    with pytest.raises(json_pieces.TooDeep):
        json_pieces.whole(f"[[],{'[' * 98}{innermost}".encode())


def test_json_past_the_size_limit_is_refused(make_bank):
    bank = make_bank(IDEMPOTENCY_MAX_JSON_BYTES=100)
    bank.route()(bank.pay)
    assert problem(bank.post(json="x" * 99)) == (413, "IDEMPOTENCY_BODY_TOO_LARGE")
    assert bank.post(json="x" * 98).status_code == 201


def test_a_json_media_type_and_the_headers_in_vary_are_compared(bank):
    bank.route(vary=["X-Dry-Run"])(bank.pay)

    def status(*headers, kind="application/vnd.bank.v1+json"):
        return bank.post(data="{}", content_type=kind, headers=headers).status_code

    assert status(("X-Dry-Run", "a, b")) == status(("x-dry-run", "a,b "), ("Other", "1")) == 201
    assert status() == status(("X-Dry-Run", "")) == status(("X-Dry-Run", "a")) == 422
    assert status(("X-Dry-Run", "a, b"), kind="application/vnd.bank.v2+json") == 422
    assert bank.runs == 1


@pytest.mark.parametrize(
    "body",
    [
        lambda trace, amount: {"json": [{"meta": {"traceId": trace}, "traceId": amount}]},
        lambda trace, amount: {"data": {"meta.traceId": trace, "traceId": amount}},
        lambda trace, amount: multipart("b", **{"meta.traceId": trace, "traceId": amount}),
    ],
    ids=["json", "form", "multipart"],
)
def test_ignored_fields_are_not_compared_and_still_reach_the_view(bank, body):
    bank.route(ignore=["meta.traceId"])(lambda: str(request.get_json(silent=True) or request.form))
    assert "first" in bank.post(**body("first", "5")).text
    assert is_replay(bank.post(**body("second", "5")))
    assert bank.post(**body("first", "6")).status_code == 422


def test_a_form_of_more_parts_than_flask_allows_by_default(bank):
    @bank.route()
    def view():
        request.max_form_parts = 2000
        return [len(request.form)]

    values = {str(number): "x" for number in range(1500)}
    assert bank.post(**multipart("one", **values)).json == [1500]
    assert is_replay(bank.post(**multipart("another", **values)))


def test_our_copy_of_a_json_body_is_gone_before_the_view_runs(bank):
    body = json.dumps([[] for _ in range(100_000)])
    bank.route()(lambda: [tracemalloc.get_traced_memory()[0]])
    bank.post(key="warm")
    tracemalloc.start()
    try:
        (in_use,) = bank.post(data=body, content_type=JSON).json
    finally:
        tracemalloc.stop()
    assert in_use < 5 * len(body)


def test_an_anchored_path_is_ignored_only_at_the_top(bank):
    bank.route(ignore=["$.id"])(bank.pay)
    calls = [{"id": 1, "params": {"id": 1}}, {"id": 2, "params": {"id": 1}}, {"params": {"id": 2}}]
    assert [bank.post(json=call).status_code for call in calls] == [201, 201, 422]


def some_json(random, depth=0):
    """Text, since no dict holds a member twice."""
    space = lambda: random.choice(["", "", " ", "\n\t"])  # noqa: E731
    texts = ["a", "b", "", "a.b", "é", "😀", ",", "[{", "]", r"\"", r"\\", r"\u0061", r"\n"]
    string = lambda: '"{}"'.format("".join(random.choices(texts, k=random.choice([1, 1, 1, 5]))))  # noqa: E731
    kind = random.choice("[[{{{s0" if depth < 4 else "s0")
    if kind in "s0":
        return string() if kind == "s" else random.choice(["-0", "1.50", "1E2", "null", "9" * 30])
    name = (lambda: f"{string()}{space()}:") if kind == "{" else str
    items = (name() + space() + some_json(random, depth + 1) for _ in range(random.randrange(5)))
    return kind + space() + f"{space()},".join(items) + {"[": "]", "{": "}"}[kind] + space()


def plainly_canonical(text, ignore):
    def spell(node, at):
        if isinstance(node, list):
            return "[{}]".format(",".join(spell(item, at) for item in node))
        if isinstance(node, dict):
            kept = (name for name in sorted(node) if not is_ignored(f"{at}.{name}"))
            members = (f"{spell(name, at)}:{spell(node[name], f'{at}.{name}')}" for name in kept)
            return "{{{}}}".format(",".join(members))
        return node.decode() if isinstance(node, bytes) else json.dumps(node, ensure_ascii=False)

    def is_ignored(field):
        return any(f"${field}" == path or f".{field}".endswith(f".{path}") for path in ignore)

    return spell(json.loads(text, parse_float=str.encode), "").encode()


def unless_malformed(function, *arguments):
    with suppress(ValueError):
        return function(*arguments)


@pytest.mark.parametrize("seeds", [range(1500), pytest.param(range(10**5), marks=THOROUGH)])
def test_json_that_is_cut_into_pieces_comes_out_as_if_parsed_whole(monkeypatch, seeds):
    for seed in seeds:
        random = Random(seed)
        monkeypatch.setattr(json_pieces, "PIECE_BYTES", random.choice([1, 2, 7, 30, 200, 10**6]))
        text, ignore = some_json(random), random.sample(["a", "a.b", "$.b", "$.é.a"], seed % 3)
        if seed % 4 == 0:
            at = random.randrange(len(text))
            text = text[:at] + random.choice(["", *'[]{}",:\\']) + text[at + 1 :]
        data = text.encode(random.choice(["utf-8", "utf-8-sig", "utf-16"]))
        whole = unless_malformed(canonical_json.of_whole, data, Paths(ignore))
        pieces = json_pieces.pieces(io.BytesIO(data))
        joined = unless_malformed(canonical_json.of_pieces, pieces, Paths(ignore))
        assert whole == joined == unless_malformed(plainly_canonical, text, ignore), seed
        if whole and text.startswith("{"):
            found = exact_json.member(json_pieces.pieces(io.BytesIO(data)), "a")
            if not isinstance(expected := exact_json.loads(data).get("a"), list | dict):
                assert found == expected, seed


@pytest.mark.databases("sqlite")
def test_a_changed_form_with_a_nameless_part_is_a_mismatch(bank):
    bank.route()(bank.pay)

    def send(text):
        body = f"--x\r\nContent-Disposition: form-data\r\n\r\n{text}\r\n--x--\r\n"
        return bank.post(data=body, content_type="multipart/form-data; boundary=x").status_code

    assert [send(1), send(1), send(2)] == [201, 201, 422]


@pytest.mark.databases("sqlite")
def test_a_temporary_folder_that_cannot_be_used_is_the_servers_fault(bank, monkeypatch, caplog):
    bank.route()(bank.pay)
    with monkeypatch.context() as patch:
        body = {"data": b"." * 2**21, "content_type": "text/plain"}
        patch.setattr("tempfile.tempdir", "/no/such/folder")
        assert problem(bank.post(**body)) == (503, "IDEMPOTENCY_STORE_UNAVAILABLE")
    assert ("/no/such/folder" in caplog.text, bank.runs) == (True, 0)
    assert bank.post(**body).status_code == 201
