"""Hours, days and calendar months, in UTC, and how long the ledger keeps each."""

from datetime import UTC, datetime
from typing import Literal, NamedTuple, Self

Width = Literal["1h", "1d", "1mo"]

HOUR_S, DAY_S = 3600, 86_400
KEPT_DAYS: dict[Width, int] = {"1h": 35, "1d": 400, "1mo": 5 * 366}
_LONGEST_S: dict[Width, int] = {"1h": HOUR_S, "1d": DAY_S, "1mo": 31 * DAY_S}


class Period(NamedTuple):
    width: Width
    start: int  # Unix seconds

    @classmethod
    def at(cls, width: Width, time_s: float) -> Self:
        start = int(time_s) - int(time_s) % min(_LONGEST_S[width], DAY_S)
        if width == "1mo":
            start -= (datetime.fromtimestamp(start, UTC).day - 1) * DAY_S
        return cls(width, start)

    @classmethod
    def oldest(cls, width: Width, now: float) -> Self:
        """That the ledger still keeps."""
        return cls.at(width, max(now - KEPT_DAYS[width] * DAY_S, 0))

    @classmethod
    def named(cls, field: str) -> Self:
        """The period whose name begins this field's."""
        name, start, *_ = field.split("/")
        return cls(next(width for width in KEPT_DAYS if width == name), int(start))

    @property
    def name(self) -> str:
        return f"{self.width}/{self.start}"

    @property
    def end(self) -> int:
        return self.at(self.width, self.start + _LONGEST_S[self.width]).start


def spelt(time_s: float) -> str:
    return datetime.fromtimestamp(time_s, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
