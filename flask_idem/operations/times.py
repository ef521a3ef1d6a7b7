"""Converts between the tables' milliseconds and an operator's datetimes."""

from datetime import UTC, datetime

from ..config.options import MILLISECOND
from ..errors import UsageError

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def from_milliseconds(milliseconds: int) -> datetime:
    return _EPOCH + milliseconds * MILLISECOND


def to_milliseconds(time: datetime) -> int:
    """Convert a time to milliseconds since 1970, rounded up. One with no zone is in UTC."""
    if not isinstance(time, datetime):
        raise UsageError(f"A time is a datetime, not a {type(time).__name__}.")
    return -((_EPOCH - time.replace(tzinfo=time.tzinfo or UTC)) // MILLISECOND)
