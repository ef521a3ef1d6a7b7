"""The recovery cases that a soak has left, and which fault each one is owed to."""

from collections import Counter
from typing import NamedTuple

from flask_idem import policies
from flask_idem.storage.identity import request_id
from tests.soak.plan import AFTER_COMMIT, KILL, Fault, Operation

EXCEPTION = Fault("view raised", AFTER_COMMIT)
#: Such as a Galera conflict or a busy SQLite file, after the view's first commit.
OTHER = Fault("other", "")
#: The view runs at most once, or the database could not say that its domain key was taken.
IN_DOUBT = Fault("any, with nothing written", "")

#: At the most, how long the response that closes a case waits for the disk.
UNFLUSHED_SECONDS = 2


class Case(NamedTuple):
    operation: Operation
    #: The ledger entries that it says were committed.
    receipts: list[str]
    is_in_doubt: bool = False

    def answer_to_its_writer(self, entries):
        """What was heard of the request that wrote them. `entries` is by receipt."""
        requests = {entries[receipt].request for receipt in self.receipts if receipt in entries}
        return next((each for each in self.operation.answers if each.request in requests), None)


def pair_with_operations(listed, plan, ledger, *, counts_ignored_inserts):
    """A listed case does not show its key, so it is matched by its id."""
    source = policies.DEFAULT.key.source
    by_id = {request_id((str(each.caller),), source, each.key).hex(): each for each in plan}
    claims = Counter(operation.postings[0] for operation in plan)
    cases = []
    for record_id, case in listed.items():
        operation = by_id[record_id]
        receipts = [key for commit in case["commits"] for key in commit.get("entries", ())]
        if operation.runs_at_most_once:  # Its case lists no commit, and stands for whatever it did.
            requests = {answer.request for answer in operation.answers}
            receipts += [entry.receipt for entry in ledger.entries if entry.request in requests]
        is_repeat = claims[operation.postings[0]] > 1 and not receipts
        cases.append(Case(operation, receipts, is_in_doubt=counts_ignored_inserts and is_repeat))
    return cases


def count_by_cause(cases, ledger, strikes):
    entries = {entry.receipt: entry for entry in ledger.entries}
    return Counter(_cause(case, entries, strikes) for case in cases)


def _cause(case, entries, strikes):
    answer = case.answer_to_its_writer(entries)
    if answer is None:
        return IN_DOUBT if case.is_in_doubt or case.operation.runs_at_most_once else OTHER
    if answer.has_raised:
        return EXCEPTION
    worker = entries[case.receipts[0]].worker
    for strike in strikes:
        if answer.status is None:
            is_cause = strike.fault.kind == KILL and strike.worker == worker
        else:
            is_cause = strike.is_outage_that_met(answer, UNFLUSHED_SECONDS * answer.succeeded)
        if is_cause:
            return strike.fault
    return OTHER
