"""A trace's column of times, as seconds. A wrong unit would give a wrong fleet, so a doubt is refused."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime

from dateutil import parser

UNITS_S = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "days": 86400.0}

_NUMBER = re.compile(r"-?\d+(\.\d*)?")
_DIGITS_OF_A_DATE = re.compile(r"(20\d\d(?:0[1-9]|1[0-2])[0-3]\d)((?:[0-2]\d(?:[0-5]\d){0,2})?)\.?(\d*)")
_HAS_SECONDS = re.compile(r"\d:\d\d:\d\d|T\d{6}")
_HAS_DATE = re.compile(r"\d{4}|\d+[-/.]\w+[-/.]\d+\s")
# The years 2000 to 2100, as Unix time and as a spreadsheet counts days.
_UNIX_S, _SPREADSHEET_DAYS = (946_684_800, 4_102_444_800), (36_526, 73_051)
_LONGEST_COUNTED_S = 31 * 86400


class BadTime(ValueError):
    def __init__(self, position: int, why: str) -> None:
        super().__init__(why)
        self.position = position


def seconds(cells: Sequence[str], unit: str | None = None, usual_unit: str = "s") -> list[float]:
    """`unit` is the one that the file names. Numbers that show no other have `usual_unit`."""
    if not _NUMBER.fullmatch(cells[0]):
        return _dates(cells)
    for position, cell in enumerate(cells):
        if not _NUMBER.fullmatch(cell):
            raise BadTime(position, "the first time is a number, and this one is not")
    digits = [match for cell in cells if (match := _DIGITS_OF_A_DATE.fullmatch(cell))]
    if (
        unit is None
        and len(digits) == len(cells)
        and all(len(each[2]) == 6 or not each[3] for each in digits)
    ):
        if not all(len(each[2]) == 6 for each in digits):
            raise BadTime(0, "this looks like a date, and it has no seconds")
        return _dates([f"{each[1]}T{each[2]}.{each[3] or 0}" for each in digits])
    numbers = [float(cell) for cell in cells]
    unit_s = UNITS_S[unit or _unit_of(numbers, usual_unit)]
    return [number * unit_s if unit_s > 1 else number / round(1 / unit_s) for number in numbers]


def _unit_of(numbers: list[float], usual_unit: str) -> str:
    low, high = min(numbers), max(numbers)
    for unit in ("s", "ms", "us", "ns"):
        if _UNIX_S[0] <= low * UNITS_S[unit] and high * UNITS_S[unit] < _UNIX_S[1]:
            return unit
    if usual_unit != "s":
        return usual_unit
    if (low >= _SPREADSHEET_DAYS[0] and high < min(_SPREADSHEET_DAYS[1], low + 366)) or 0 < low < high < 1:
        doubt = "these times could be seconds, or days as a spreadsheet counts them"
    elif high - low > _LONGEST_COUNTED_S:
        doubt = "as seconds, these times would span more than a month"
    else:
        return "s"
    names = ", ".join(f"TIMESTAMP_{unit}" for unit in UNITS_S)
    raise BadTime(numbers.index(high), f"{doubt}. Give the column one of these names: {names}")


def _dates(cells: Sequence[str]) -> list[float]:
    month_first, day_first = [], []
    for position, cell in enumerate(cells):
        try:
            month_first.append(moment := _moment(cell, day_first=False))
            day_first.append(moment if cell[:4].isdecimal() else _moment(cell, day_first=True))
        except (ValueError, OverflowError):
            raise BadTime(position, "this is not a time such as 2024-03-04 10:00:00") from None
        if (moment.tzinfo is None) != (month_first[0].tzinfo is None):
            raise BadTime(position, "some times have a time zone, and some have none")
        if moment - month_first[0] != day_first[-1] - day_first[0]:
            raise BadTime(position, "the day could come first, or the month. Write dates like 2024-03-04")
    if not any(map(_HAS_SECONDS.search, cells)):
        raise BadTime(0, "the times have no seconds, so each minute's requests would come at once")
    # Local time would put a jump in a trace that spans a change of the clocks.
    return [moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() for moment in month_first]


def _moment(cell: str, *, day_first: bool) -> datetime:
    try:
        return datetime.fromisoformat(cell)  # the usual form, and a hundred times faster
    except ValueError:
        if not _HAS_DATE.search(re.sub(r"\d+:[\d:.,]+", " ", cell)):
            raise
        moment: datetime = parser.parse(cell, dayfirst=day_first, tzinfos=_known_zone)
        return moment


def _known_zone(name: str | None, offset_s: int | None) -> int | None:
    if name and offset_s is None:  # CST alone is three zones
        raise ValueError(name)
    return offset_s
