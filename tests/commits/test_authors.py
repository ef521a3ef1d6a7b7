"""A flush belongs to whoever made its changes, even if a hook and the view share an object."""

from decimal import Decimal
from ipaddress import ip_address

import pytest
import sqlalchemy as sa
from flask import g

from tests.support.bank import THREE, UNKNOWN, problem

pytestmark = pytest.mark.databases("sqlite")


class Basket:
    """A mutable value that cannot be compared."""

    items = 0


@pytest.fixture
def bank(make_bank):
    bank = make_bank(TESTING=False)

    class Account(bank.db.Model):
        id = sa.Column(sa.Integer, primary_key=True)
        balance = sa.Column(sa.Numeric(12, 2))
        last_seen = sa.Column(sa.DateTime)
        extra = sa.Column(sa.PickleType)

    Account.__table__.create(bank.engine)
    bank.sql("INSERT INTO account (id, balance) VALUES (1, 500)")
    bank.app.before_request(lambda: setattr(g, "account", bank.session.get(Account, 1)))
    return bank


def in_a_hook(bank, column, value):
    bank.app.before_request(lambda: setattr(g.account, column, value()))


@pytest.mark.databases(*THREE)
@pytest.mark.parametrize("assignments", [1, 2, 3])
def test_the_view_assigns_the_column_that_a_hook_assigned(bank, assignments):
    in_a_hook(bank, "balance", lambda: g.account.balance + Decimal("0.01"))

    @bank.route()
    def view():
        for _ in range(assignments):  # Python gives the second value the address of the hook's.
            g.account.balance -= 10
        bank.session.commit()
        raise LookupError

    assert [bank.post().status_code for _ in range(3)] == [500, 409, 409]
    (balance,) = bank.sql("SELECT balance FROM account")[0]
    assert float(balance) == 500.01 - 10 * assignments


@pytest.mark.parametrize(
    ("value", "change"),
    [
        (lambda: {"items": []}, lambda extra: extra["items"].append(1)),
        (Basket, lambda extra: setattr(extra, "items", 1)),
    ],
    ids=["a dict", "an object"],
)
def test_the_view_changes_the_hooks_value_in_place(bank, value, change):
    in_a_hook(bank, "extra", value)
    bank.route()(lambda: change(g.account.extra) or bank.session.commit() or ("", 500))
    assert (bank.post().status_code, problem(bank.post())) == (500, UNKNOWN)


@pytest.mark.parametrize("status", [400, 503])
@pytest.mark.parametrize("committer", ["the view", "a later hook"])
@pytest.mark.parametrize(
    ("column", "value"),
    [("last_seen", sa.func.now), ("extra", lambda: {"from": ip_address("127.0.0.1")})],
    ids=["an expression", "a dict"],
)
def test_a_hooks_own_change_frees_the_key(bank, column, value, committer, status):
    in_a_hook(bank, column, value)
    bank.app.after_request(lambda response: bank.session.commit() or response)
    bank.route()(lambda: (committer == "the view" and bank.session.commit()) or ("", status))
    assert [bank.post().status_code for _ in range(2)] == [status, status]
    assert (bank.runs, bank.count("records")) == (2, 0)
    assert bank.sql(f"SELECT count({column}) FROM account") == [(1,)]
