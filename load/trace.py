"""Reads a trace of requests in the CSV form of Azure's public LLM inference traces."""

import codecs
import csv
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

COLUMNS = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")


class Arrival(NamedTuple):
    at_s: float  # since the first request
    prompt_tokens: int
    output_tokens: int


class TraceError(Exception):
    """The file is not a usable trace. The message says where and why."""


def read_trace(path: Path | str) -> list[Arrival]:
    """Return the requests in order of arrival. A timestamp is an ISO date and time, or seconds."""
    rows = csv.reader(_read_text(Path(path)).splitlines())
    header = [name.strip().lower() for name in next(rows, [])]
    if missing := [name for name in COLUMNS if name.lower() not in header]:
        raise TraceError(f"{path} has no column {', '.join(missing)}. Its header needs {','.join(COLUMNS)}.")
    places = [header.index(name.lower()) for name in COLUMNS]
    found = []
    for row in filter(any, rows):
        try:
            timestamp, prompt, output = (row[place].strip() for place in places)
            arrival = Arrival(_seconds(timestamp), int(prompt), int(output))
            if min(arrival.prompt_tokens, arrival.output_tokens) < 0:
                raise ValueError
        except (IndexError, ValueError):
            raise TraceError(
                f"{path}, line {rows.line_num}: expected a time and two token counts, not {','.join(row)!r}."
            ) from None
        found.append(arrival)
    if not found:
        raise TraceError(f"{path} holds no request.")
    found.sort(key=lambda arrival: arrival.at_s)
    return [arrival._replace(at_s=arrival.at_s - found[0].at_s) for arrival in found]


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return data.decode("utf-16" if utf16 else "utf-8-sig")
    except OSError as error:
        raise TraceError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise TraceError(f"{path} is not a text file.") from None


def _seconds(timestamp: str) -> float:
    if timestamp.replace(".", "", 1).isdecimal():
        return float(timestamp)
    moment = datetime.fromisoformat(timestamp)
    # Local time would put a jump in a trace that spans a change of the clocks.
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
