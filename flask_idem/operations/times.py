"""Between the tables' milliseconds and an operator's datetimes."""

from datetime import UTC, datetime


def from_milliseconds(milliseconds: int) -> datetime:
    return datetime.fromtimestamp(milliseconds / 1000, UTC)


def aware(time: datetime) -> datetime:
    """A time with no zone is in UTC, as all those that we give out are."""
    return time.replace(tzinfo=time.tzinfo or UTC)
