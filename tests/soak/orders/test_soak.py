"""Short seeded soaks of the shop. The long ones are in docs/soak.md."""

import pytest

from tests.soak.orders import books, checker, plan, sabotage
from tests.soak.orders.run import soak
from tests.soak.plan import DATABASE, FREEZE, KILL
from tests.soak.setups import SETUPS

pytestmark = pytest.mark.skipif(
    not SETUPS["postgresql"].installed(), reason="postgresql is not installed"
)


def test_all_work_is_finished_once_under_faults():
    report = soak("postgresql", 80, seed=1, fault_every=10, deck=[KILL, KILL, FREEZE, DATABASE])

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
    report = soak(
        "postgresql", 6, seed=1, fault_every=2, deck=[KILL], moments=[moment], sabotaged=sabotaged
    )

    assert {kind for kind, _ in report.violations} == {violation}
