"""Arguments and results keep their types."""

import dataclasses
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest
from flask import abort, request
from hypothesis import given
from hypothesis import strategies as st

from flask_idem import UsageError, attempt
from flask_idem.storage import values
from tests.support.bank import KEY
from tests.tasks.test_keys import in_context

pytestmark = pytest.mark.databases("sqlite")

ALL = {
    "price": Decimal("1.10"),
    "ids": [UUID(int=7), "00000000-0000-0000-0000-000000000007"],
    "day": date(2027, 1, 2),
    "times": [datetime(2027, 1, 2, 3, 4, 5, 6), datetime(2027, 1, 2, tzinfo=UTC)],
    "local": datetime(2027, 3, 27, 12, tzinfo=ZoneInfo("Europe/Paris")),
    "looks tagged": ["!", {"0": "Decimal"}],
}

leaves = st.one_of(
    *(st.none(), st.booleans(), st.integers(), st.floats(allow_nan=False), st.text()),
    *(st.decimals(), st.uuids(), st.dates(), st.datetimes(timezones=st.none() | st.just(UTC))),
)
trees = st.recursive(
    leaves, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=12
)


@given(trees)
def test_any_value_comes_back_as_itself(value):
    back = values.decode(values.encode(value))
    assert repr(back) == repr(value).replace(", fold=1", "")


def test_a_time_keeps_its_zone():
    back = values.decode(values.encode(ALL))
    assert (back["local"] + timedelta(days=1)).isoformat() == "2027-03-28T12:00:00+02:00"


def test_through_arguments_steps_results_and_domain_keys(bank):
    seen = []

    @bank.task
    def echo(value):
        seen.extend([value, attempt.step("echo", lambda: value)])
        return value

    @bank.route(commit=True)
    def view():
        seen.append(echo(ALL))
        if request.headers.get("Fail"):
            abort(502)
        seen.extend(bank.idem.once("echo", 1, lambda: ALL).value for _ in range(2))
        return echo.defer(value=ALL) or {}

    bank.post(headers=[("Fail", "yes")])
    seen.append(in_context(bank, bank.idem.lookup, "ann", KEY).results["echo"])
    bank.post(), bank.work()
    assert seen == [ALL] * 9


def test_a_step_gives_back_a_decimal_to_count_with(bank):
    bank.route()(lambda: [str(attempt.step("price", lambda: Decimal("1.10")) * 3)])
    assert bank.post().json == ["3.30"]


def test_any_other_result_is_what_the_apps_json_makes_of_it(bank):
    line = dataclasses.make_dataclass("Line", ["price"])(Decimal(1))
    result = in_context(bank, bank.idem.once, "quote", 1, lambda: {1: (line,)})
    assert result.value == {"1": [{"price": Decimal(1)}]}
    with pytest.raises(UsageError, match="must be JSON"):
        in_context(bank, bank.idem.once, "quote", 2, object)


def test_a_case_shows_typed_arguments(bank):
    fail = bank.task(lambda price: 1 / 0, name="fail", retries=0)
    in_context(bank, fail.defer, Decimal("1.10")), bank.work()
    assert in_context(bank, bank.idem.cases)[0].arguments == ([Decimal("1.10")], {})
    assert (bank.cases()[0]["arguments"], "1.10" in bank.cli("cases").output) == (
        [["1.10"], {}],
        True,
    )


def test_an_argument_that_is_nested_too_deeply(bank):
    nested = []
    nested.append(nested)
    with pytest.raises(UsageError, match="recursion"):
        in_context(bank, bank.task(lambda value: None, name="deep").defer, nested)
