"""Overlapping runs and refusals are violations, unless the right fault explains them."""

import pytest

from tests.soak.clients import Answer
from tests.soak.faults import Strike
from tests.soak.plan import (
    AT_RANDOM,
    BLACK_HOLE,
    DATABASE,
    FREEZE,
    KILL,
    PARTITION,
    Fault,
    Operation,
)
from tests.soak.timing import LATE, OVERLAP, Timing
from tests.soak.visits import NEVER, Visit

LEASE = 3
OURS, ANOTHER = 1, 2  # each is a server with one worker


def strike(kind, began_at, repaired_at, at=OURS):
    return Strike(Fault(kind, AT_RANDOM), began_at, at, at, repaired_at)


def request(status, arrived_at, heard_at, *, run=(), at=OURS):
    name = f"sent at {arrived_at}"
    times = {"sent_at": arrived_at, "heard_at": heard_at}
    answer = Answer(status, b'{"retryable": true}', view_ran=bool(run), request=name, **times)
    return answer, Visit("key", name, at, at, arrived_at, *run)


def timing(requests, strikes):
    answers, visits = zip(*requests, strict=True)
    return Timing([Operation("key", "/", [], answers=answers)], {"key": visits}, strikes, LEASE)


def kinds_found(requests, *strikes):
    return {kind for kind, _ in timing(requests, strikes).violations}


SLOW = request(201, 10, 20, run=(10, 20))
DUPLICATE = request(201, 15, 16, run=(15, 16), at=ANOTHER)
KILLED = request(None, 10, 11, run=(10, NEVER))


@pytest.mark.parametrize("kind", [FREEZE, PARTITION, DATABASE])
def test_an_overlap_is_excused_by_a_fault_that_kept_the_lease_from_being_renewed(kind):
    found = timing([SLOW, DUPLICATE], [strike(kind, 11, 14)])

    assert (found.violations, found.overlaps) == ([], {kind: 1})


@pytest.mark.parametrize(
    "strikes",
    [
        [],
        [strike(BLACK_HOLE, 11, 14)],
        [strike(FREEZE, 5, 9)],
        [strike(FREEZE, 17, 19)],
        [strike(PARTITION, 11, 14, at=ANOTHER)],
        [strike(KILL, 19, 19)],
    ],
)
def test_no_other_fault_excuses_an_overlap(strikes):
    assert kinds_found([SLOW, DUPLICATE], *strikes) == {OVERLAP}


def test_a_killed_run_is_over():
    assert kinds_found([KILLED, DUPLICATE], strike(KILL, 11, 11)) == set()


def test_in_progress_is_no_refusal_of_service_while_an_attempt_runs():
    assert kinds_found([SLOW, request(409, 15, 16)]) == set()


@pytest.mark.parametrize(("seconds", "expected"), [(2, set()), (4, {LATE})])
def test_a_dead_attempt_may_hold_its_key_for_a_lease(seconds, expected):
    refused = request(409, 11 + seconds, 12 + seconds, at=ANOTHER)

    assert kinds_found([KILLED, refused], strike(KILL, 11, 11)) == expected


@pytest.mark.parametrize("refused", [request(503, 18, 19), request(201, 12, 19, run=(18, 19))])
def test_a_late_refusal_or_stall_is_measured_from_the_end_of_the_fault(refused):
    found = timing([refused], [strike(DATABASE, 11, 14)])

    assert [kind for kind, _ in found.violations] == [LATE]
    assert found.recoveries == {DATABASE: 4}


def test_a_fault_elsewhere_explains_no_refusal():
    assert kinds_found([request(503, 12, 13)], strike(PARTITION, 11, 14, at=ANOTHER)) == {LATE}
