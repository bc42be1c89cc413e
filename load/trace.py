"""Reads a trace of requests as Azure's CSV, Mooncake's JSON lines or Forebay's access log."""

import codecs
import csv
import re
from collections import defaultdict
from pathlib import Path
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct, convert
from msgspec.json import decode

from load.trace_times import UNITS_S, BadTime, seconds

COLUMNS = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")
_Tokens = Annotated[int, Meta(ge=0, le=10**8)]
_TIME_COLUMN = re.compile(f"timestamp({'|'.join(UNITS_S)})?")
_ALIASES = {  # as in BurstGPT's traces and in exports of usage
    "requesttokens": "contexttokens",
    "prompttokens": "contexttokens",
    "inputtokens": "contexttokens",
    "responsetokens": "generatedtokens",
    "completiontokens": "generatedtokens",
    "outputtokens": "generatedtokens",
    "modelname": "model",
    "modelid": "model",
}
_TITLE_LINES = 20  # how far down the header may be
_DECIMALS = re.compile(r"(\d+)[.,]0+")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}([,.'\s]\d{3})+")


class Arrival(NamedTuple):
    at_s: float  # since the first request
    prompt_tokens: int
    output_tokens: int


class TraceError(Exception):
    """The file is not a usable trace. The message says where and why."""


class _Row(NamedTuple):
    line: int
    time: str
    prompt_tokens: int
    output_tokens: int
    model: str | None = None  # None where the file names none


class _Units(NamedTuple):
    named: str | None  # by the header
    usual: str


class _MooncakeLine(Struct):
    timestamp: float  # in milliseconds
    input_length: _Tokens
    output_length: _Tokens
    model: str | None = None


class _LogLine(Struct):
    time: str
    prompt_tokens: _Tokens
    generated_tokens: _Tokens
    model: str | None = None


def read_trace(path: Path | str, model: str | None = None) -> list[Arrival]:
    """Return the requests in order of arrival. `model` chooses among the file's, and a log needs it."""
    rows, unit, is_log = _read_rows(path)
    names = {row.model or "" for row in rows}
    if model in names:
        rows = [row for row in rows if (row.model or "") == model]
    elif is_log and (model is not None or len(names) > 1):
        raise TraceError(f"{path} has requests for {', '.join(sorted(names))}. Name one with --model.")
    return [arrival for arrival, _ in _timed(path, rows, unit)]


def read_models(path: Path | str) -> dict[str, list[Arrival]]:
    """Return each model's requests in order of arrival, all timed from the file's first."""
    rows, unit, _ = _read_rows(path)
    if all(row.model is None for row in rows):
        raise TraceError(f"{path} names no models. It needs a Model column, or to be an access log.")
    traces = defaultdict(list)
    for arrival, row in _timed(path, rows, unit):
        if not row.model:
            raise TraceError(f"{path}, line {row.line}: this request names no model.")
        traces[row.model].append(arrival)
    return dict(traces)


def _read_rows(path: Path | str) -> tuple[list[_Row], _Units, bool]:
    """The rows, the units of their times, and whether they are from an access log."""
    text = _read_text(Path(path))
    if text.lstrip().startswith("{"):
        (rows, is_log), units = _from_json(path, text), _Units(None, "ms")
    else:
        (rows, units), is_log = _from_csv(path, text), False
    if not rows:
        raise TraceError(f"{path} holds no request.")
    return rows, units, is_log


def _timed(path: Path | str, rows: list[_Row], units: _Units) -> list[tuple[Arrival, _Row]]:
    try:
        times_s = seconds([row.time for row in rows], *units)
    except BadTime as error:
        row = rows[error.position]
        raise TraceError(f"{path}, line {row.line}, {row.time!r}: {error}.") from None
    first_s = min(times_s)
    found = [(Arrival(at_s - first_s, *row[2:4]), row) for at_s, row in zip(times_s, rows, strict=True)]
    return sorted(found, key=lambda each: each[0].at_s)


def _from_csv(path: Path | str, text: str) -> tuple[list[_Row], _Units]:
    lines = text.splitlines()
    top, delimiter, names, unit = _header(path, lines)
    reader = csv.reader(lines[top:], delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [(top + reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except csv.Error as error:
        raise TraceError(f"{path}, line {top + reader.line_num}: {error}.") from None
    table = {line: row for line, row in rows if any(row)}
    named = max(place for place, name in enumerate(names, 1) if name)
    widths = {len(row) for row in table.values()}
    for line, row in table.items():
        # Empty cells at the end are harmless where every row has them. Elsewhere the others may have shifted.
        if len(row) < named or any(row[named:]) or (len(widths) > 1 and len(row) > len(names)):
            raise TraceError(
                f"{path}, line {line}: the header has {named} columns, and this row has {len(row)} cells: "
                f"{delimiter.join(row)[:200]!r}."
            )
    times, prompts, outputs = (
        {line: row[names.index(name.lower())] for line, row in table.items()} for name in COLUMNS
    )
    if delimiter == ";":  # a spreadsheet chooses it where the comma is the decimal mark
        times = {line: re.sub(r"(?<=\d),(?=\d+$)", ".", time) for line, time in times.items()}
    models = [row[names.index("model")] if "model" in names else None for row in table.values()]
    counts = _counts(path, prompts), _counts(path, outputs)
    return list(map(_Row, table, times.values(), *counts, models)), _Units(unit, "s")


def _header(path: Path | str, lines: list[str]) -> tuple[int, str, list[str], str | None]:
    """The header's line, the delimiter, the columns' plain names, and the unit in the time column's."""
    for line, text in enumerate(lines[:_TITLE_LINES], 1):
        for delimiter in ",;\t|":
            cells = next(csv.reader([text[:10_000]], delimiter=delimiter), [])
            written = [re.sub(r"[\W_]", "", cell.lower()) for cell in cells]
            names = ["timestamp" if _TIME_COLUMN.fullmatch(name) else name for name in written]
            names = [name if _ALIASES.get(name) in names else _ALIASES.get(name, name) for name in names]
            if all(names.count(name.lower()) == 1 for name in COLUMNS):
                return line, delimiter, names, written[names.index("timestamp")][len("timestamp") :] or None
    raise TraceError(f"{path} has no header with each of the columns {','.join(COLUMNS)} once.")


def _counts(path: Path | str, cells: dict[int, str]) -> list[int]:
    """Counts are whole, so `1,200` has a thousands mark. `1.000` has too, unless all cells have decimals."""
    all_decimal, counts = all(map(_DECIMALS.fullmatch, cells.values())), []
    for line, cell in cells.items():
        if _THOUSANDS.fullmatch(cell) and not all_decimal:
            digits = re.sub(r"\D", "", cell)
        else:
            digits = whole[1] if (whole := _DECIMALS.fullmatch(cell)) else cell
        try:
            counts.append(convert(int(digits), _Tokens))
        except ValueError:
            raise TraceError(f"{path}, line {line}: {cell[:200]!r} is not a count of tokens.") from None
    return counts


def _from_json(path: Path | str, text: str) -> tuple[list[_Row], bool]:
    """The rows, and whether they are from an access log."""
    found, logged = [], []
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            if "time" not in (fields := decode(line, type=dict)):
                row = convert(fields, _MooncakeLine, strict=False)
                found.append(
                    _Row(number, f"{row.timestamp:f}", row.input_length, row.output_length, row.model)
                )
            elif (entry := convert(fields, _LogLine, strict=False)).prompt_tokens:  # others reached no model
                logged.append(
                    _Row(number, entry.time, entry.prompt_tokens, entry.generated_tokens, entry.model)
                )
        except ValueError as error:
            raise TraceError(
                f"{path}, line {number}: {error}. Expected timestamp, input_length and output_length, "
                "or an access log's time, prompt_tokens and generated_tokens."
            ) from None
    if found and logged:
        raise TraceError(f"{path} mixes an access log with lines of another trace.")
    return found or logged, bool(logged)


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return data.decode("utf-16" if utf16 else "utf-8-sig")
    except OSError as error:
        raise TraceError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise TraceError(f"{path} is not a text file.") from None
