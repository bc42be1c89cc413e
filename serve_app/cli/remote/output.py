"""Tables and times, for people."""

import json
import re
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

from rich.cells import cell_len

from serve_app.core.errors import ForebayError

_UNITS = {"m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
_DAYS = {"yesterday": -1, "today": 0, "tomorrow": 1}
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def harmless(text: str) -> str:
    """A `user`, or a model's reply, could otherwise send commands to the terminal."""
    return _CONTROLS.sub("\ufffd", text.replace("\r\n", "\n"))


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def print_table(titles: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """One line a row however narrow the terminal is, so that no name is cut and `grep` works."""
    rows = list(rows)
    lines = [[title.upper() for title in titles], *([_cell(value) for value in row] for row in rows)]
    for column in range(len(titles)):
        width = max(cell_len(line[column]) for line in lines)
        is_figure = any(isinstance(row[column], int | float) for row in rows)
        for line in lines:
            gap = " " * (width - cell_len(line[column]))
            line[column] = gap + line[column] if is_figure else line[column] + gap
    for line in lines:
        print("  ".join(line).rstrip())


def figure(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 or value == int(value) else f"{value:.4g}"


def spelt(time_s: float | None, *, seconds: bool = False) -> str | None:
    """In UTC, as days of usage and budgets are."""
    if time_s is None:
        return None
    return datetime.fromtimestamp(time_s, UTC).strftime("%Y-%m-%d %H:%M" + ":%S" * seconds)


def parse_time(text: str, option: str, *, ahead: bool = False) -> int:
    """Unix seconds. A duration reaches back from now, or forward with `ahead`."""
    now, word = datetime.now(UTC), text.strip().lower()
    try:
        if word in _DAYS:
            moment = now.replace(hour=0, minute=0, second=0) + timedelta(days=_DAYS[word])
        elif duration := re.fullmatch(r"(\d+) ?([mhdw])", word):
            moment = now + timedelta(**{_UNITS[duration[2]]: int(duration[1]) * (1 if ahead else -1)})
        elif re.fullmatch(r"\d{10}", word):
            return int(word)
        else:
            moment = datetime.fromisoformat(text.strip())
        return int(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp())
    except (ValueError, OverflowError):
        raise ForebayError(
            f"{option}: '{text}' is not a time. Give one like 2027-03-01, 2027-03-01T14:00, today or 30d."
        ) from None


def _cell(value: Any) -> str:
    if isinstance(value, int | float) and not isinstance(value, bool):
        return figure(value)
    return "-" if value in (None, "") else " ".join(harmless(str(value)).split())
