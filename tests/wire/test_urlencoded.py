"""A form of any size has the fingerprint that the standard library's parser would give it."""

import tracemalloc
from random import Random
from urllib.parse import parse_qsl

import pytest
from flask import Flask

from flask_idem import policies
from flask_idem.storage.identity import digest
from flask_idem.wire import fingerprint, forms, multipart, urlencoded
from flask_idem.wire.body import Body

APP = Flask(__name__)
PIECES = [
    *b"& & & = = a b + % % 2 6 F g \\ x u N { \n \r \0 \x7f ;".split(b" "),
    *b"%26 %3D %3d %25 %2B %5C %00 %0A %61 %7F".split(),
    # Characters, and their halves, both escaped and raw. A surrogate sorts between the last two.
    *b"%C3 %A9 %c3%a9 \xc3 \xa9 \xc3\xa9 %ED%B2%80 \xed\xb2\x80 %F0%9F %98%80 %FF".split(),
    *"\ud7ff \ue000 😀".encode().split(),
]


def request_with(data):
    content_type = "application/x-www-form-urlencoded"
    return APP.test_request_context(method="POST", data=data, content_type=content_type)


def fingerprint_of(data, ignore=()):
    with request_with(data) as context:
        body = Body.of(context.request, policies.DEFAULT, 0)
        return fingerprint.fingerprint(context.request, body, b"secret", (), ignore)


def plain_fingerprint(data, ignore=()):
    text = data.decode(errors="surrogateescape")
    fields = parse_qsl(text, keep_blank_values=True, errors="surrogateescape")
    fields.sort(key=lambda field: field[0])
    parts = [part for name, value in fields if name not in ignore for part in (name, "text", value)]
    return digest(("fingerprint", b"secret", "POST", "", "/", b"", "form", digest(parts), ""))


@pytest.mark.parametrize(
    "seeds", [range(1500), pytest.param(range(10**5), marks=pytest.mark.thorough)]
)
def test_a_form_that_is_sorted_in_runs_comes_out_as_if_parsed_whole(monkeypatch, seeds):
    for seed in seeds:
        random = Random(seed)
        monkeypatch.setattr(urlencoded, "_SLICE_BYTES", random.choice([0, 5, 1000]))
        monkeypatch.setattr(fingerprint, "_NAMES_IN_A_RUN", random.choice([1, 3, 1000]))
        monkeypatch.setattr(fingerprint, "_NAMES_IN_A_BLOCK", random.choice([1, 2]))
        pieces = [b"&", b"=", *random.sample(PIECES, random.choice([2, 6, len(PIECES)]))]
        data = b"".join(random.choices(pieces, k=random.randint(1, 80)))
        ignore = random.sample(["a", "b", "é"], seed % 3)
        assert fingerprint_of(data, ignore) == plain_fingerprint(data, ignore), seed


SIZE = 200_000
SHAPES = {
    "one name": b"a&" * (SIZE // 2),
    "many names": b"&".join(b"%x" % number for number in range(SIZE // 5)),
    "escapes": b"a=" + b"%D0%B6" * (SIZE // 6),
    "stray percent signs": b"a=" + b"%" * SIZE,
}


@pytest.mark.parametrize("shape", SHAPES)
def test_a_form_takes_a_few_times_its_size(monkeypatch, shape):
    monkeypatch.setattr(fingerprint, "_NAMES_IN_A_RUN", 1024)  # as the form is a tenth of the limit
    expected = plain_fingerprint(SHAPES[shape])
    tracemalloc.start()
    try:
        assert fingerprint_of(SHAPES[shape]) == expected
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 12 * SIZE


def test_one_search_of_a_form_finds_its_tokens_and_its_receipts(monkeypatch):
    searches, parts = [], multipart.parts
    monkeypatch.setattr(multipart, "parts", lambda *given: searches.append(1) or parts(*given))
    data = {"csrf_token": "1", "a-csrf_token": "2", "acsrf_token": "3"}
    content_type = "multipart/form-data"
    with APP.test_request_context(method="POST", data=data, content_type=content_type) as context:
        body = Body.of(context.request, policies.FORM, 0)
        assert forms.csrf_fields(context.request, body) == ["csrf_token", "a-csrf_token"]
        assert forms.read_shown_on(context.request, body) == []
    assert len(searches) == 1
