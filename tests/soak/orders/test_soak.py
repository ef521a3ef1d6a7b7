"""Short seeded soaks of the shop. The long ones are in docs/soak.md."""

import pytest

from tests.soak.orders import books, checker, plan, sabotage
from tests.soak.orders.run import soak
from tests.soak.plan import DATABASE, FREEZE, KILL
from tests.soak.setups import SETUPS
from tests.soak.stage import Conditions

pytestmark = pytest.mark.skipif(
    not SETUPS["postgresql"].installed(), reason="postgresql is not installed"
)


def test_all_work_is_finished_once_under_faults():
    report = soak(Conditions("postgresql", 80, fault_every=10, deck=[KILL, KILL, FREEZE, DATABASE]))

    assert report.violations == []
    assert {kind for kind, _, _ in report.faults} == {KILL, FREEZE, DATABASE}
    assert report.entries[books.SHIPMENT] > 0
    assert report.resumed > 0


@pytest.mark.parametrize(
    ("sabotaged", "moment", "violation"),
    [
        (sabotage.EARLY, plan.AFTER_DEFER, checker.STRAY_EFFECT),
        (sabotage.LATE, plan.AFTER_ORDER, checker.NO_EFFECT),
    ],
)
def test_the_checker_fails_when_the_outbox_row_leaves_the_transaction(sabotaged, moment, violation):
    conditions = Conditions("postgresql", 6, fault_every=2, deck=[KILL], sabotaged=sabotaged)

    report = soak(conditions, moments=[moment])

    assert {kind for kind, _ in report.violations} == {violation}
