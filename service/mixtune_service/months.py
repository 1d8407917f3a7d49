"""GPU hours are counted by calendar months, in UTC. Pure."""

from collections.abc import Iterator
from datetime import UTC, datetime, timedelta


def month_of(time: float) -> str:
    return datetime.fromtimestamp(time, UTC).strftime("%Y-%m")


def next_month(time: float) -> float:
    first = datetime.fromtimestamp(time, UTC).replace(day=1, hour=0, minute=0, second=0, microsecond=0)
    return (first + timedelta(days=32)).replace(day=1).timestamp()


def by_month(start: float, end: float) -> Iterator[tuple[str, float]]:
    """The seconds of a stretch of time that lie in each month."""
    while start < end:
        until = min(next_month(start), end)
        yield month_of(start), until - start
        start = until
