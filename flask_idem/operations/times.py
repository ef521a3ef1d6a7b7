"""Converts between the tables' milliseconds and an operator's datetimes."""

from datetime import UTC, datetime, timedelta

from ..errors import UsageError

_EPOCH, _MILLISECOND = datetime(1970, 1, 1, tzinfo=UTC), timedelta(milliseconds=1)


def from_milliseconds(milliseconds: int) -> datetime:
    return _EPOCH + milliseconds * _MILLISECOND


def to_milliseconds(time: datetime) -> int:
    """Convert a time to milliseconds since 1970, rounded up. One with no zone is in UTC."""
    if not isinstance(time, datetime):
        raise UsageError(f"A time is a datetime, not a {type(time).__name__}.")
    return -((_EPOCH - time.replace(tzinfo=time.tzinfo or UTC)) // _MILLISECOND)
