"""A key in the body may be named by a path."""

import json
from dataclasses import replace

import pytest
from werkzeug.test import EnvironBuilder

from flask_idem import UsageError, policies
from flask_idem.testing.keys import add_key
from tests.support.bank import KEY, is_replay

pytestmark = pytest.mark.databases("sqlite")

POLICY = replace(policies.DEFAULT, key=policies.BodyField("params.key"))


@pytest.mark.parametrize("body", [{"params": {"key": KEY}}, {"params.key": KEY}])
def test_a_path_finds_the_key(bank, body):
    bank.route(policy=POLICY)(bank.pay)
    assert [is_replay(bank.post(key=None, json=body)) for _ in range(2)] == [False, True]
    assert bank.amounts() == [5]


@pytest.mark.parametrize("body", [{"key": KEY}, {"params": [{"key": KEY}, {"key": "b"}]}, []])
def test_no_match_or_several_are_refused(bank, body):
    bank.route(policy=POLICY)(bank.pay)
    assert (bank.post(key=None, json=body).status_code, bank.amounts()) == (400, [])


def test_the_test_helpers_put_the_key_at_its_path():
    environ = EnvironBuilder(method="POST", json={"params": {"amount": 5}}).get_environ()
    assert add_key(environ, POLICY, KEY)
    assert json.load(environ["wsgi.input"]) == {"params": {"amount": 5, "key": KEY}}


@pytest.mark.parametrize("path", ["$", "$.", "$[0]", ""])
def test_a_path_that_names_no_field_is_refused(bank, path):
    with pytest.raises(UsageError, match="Name a field"):
        bank.route(ignore=[path])(bank.pay)
