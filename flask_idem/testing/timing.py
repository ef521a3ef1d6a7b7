"""Notes when a request's writes committed, which decides what a crash would have left."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import StrEnum
from unittest.mock import patch

from ..commits.record_writer import RecordWriter
from ..storage.records import Record


class Timing(StrEnum):
    """Says when a view's writes committed.

    The members go from safest to riskiest. If a view's runs differ, the riskiest is reported.
    """

    WITH_RESPONSE = "No write committed before the response, so a crash would leave no case"
    IN_STEPS = "Writes committed in steps, so a retry after a crash would resume"
    CASE_FIRST = "The route has atomic=False, so any crash would leave a recovery case"
    BEFORE_RESPONSE = (
        "Writes committed before the response, so a crash in between would leave a recovery case"
    )


@contextmanager
def reporting_records(listener: Callable[[Record], None]) -> Iterator[None]:
    """Call ``listener`` with each version of a key's record that commits during the block."""
    confirm = RecordWriter.confirm

    def confirm_and_report(writer: RecordWriter, record: Record) -> None:
        confirm(writer, record)
        listener(record)

    with patch.object(RecordWriter, "confirm", confirm_and_report):
        yield
