"""`forebay usage`."""

import re
import shutil
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Annotated, Any

from typer import Option

from serve_app.cli.remote.output import parse_time, print_json, print_table, spelt
from serve_app.cli.remote.server import LOCAL_URL, ApiKey, Json, Server, Url
from serve_app.config.base import suggest
from serve_app.core.errors import ForebayError

_PATH = "/v1/organization/usage"
_GROUPS = {"key": "api_key_id", "model": "model", "user": "user_id", "kind": "kind"}
_WIDTHS = {"hour": "1h", "day": "1d", "month": "1mo"}
_SPELT_CHARS = {"hour": 16, "day": 10, "month": 7}
_TITLES = {
    "num_model_requests": "requests",
    "input_tokens": "input",
    "input_cached_tokens": "cached",
    "output_tokens": "output",
    "errors": "errors",
    "seconds": "audio seconds",
    "gpu_seconds": "gpu seconds",
    "cost": "cost",
}
_DAY_S = 86_400
_HOURS_KEPT_S = 35 * _DAY_S
_Filter = Annotated[list[str] | None, Option(help="Only this one's. Repeat it for several.")]


def usage(
    by: Annotated[
        list[str] | None, Option(help="Any of key, model, user and kind, and one of hour, day and month.")
    ] = None,
    since: Annotated[
        str | None, Option(help="A date or time in UTC, or a duration. By default, 30d.")
    ] = None,
    until: Annotated[str | None, Option(help="Likewise, and left out itself. By default, now.")] = None,
    day: Annotated[str | None, Option(help="One day in UTC: today, yesterday or a date.")] = None,
    key: _Filter = None,
    model: _Filter = None,
    user: _Filter = None,
    url: Url = LOCAL_URL,
    api_key: ApiKey = None,
    as_json: Json = False,
    as_csv: Annotated[
        bool, Option("--csv", help="Print CSV, with a row for each day, or as --by says.")
    ] = False,
) -> None:
    """Show who used how much of a running server, the heaviest first."""
    if as_json and as_csv:
        raise ForebayError("Choose --json or --csv.")
    groups, period = _grouping(by or ["key,model"])
    start_s, end_s = _range(since, until, day)
    names_an_hour = any(re.search(r"\d ?[hm]|:", text or "", re.IGNORECASE) for text in (since, until))
    in_hours = names_an_hour and start_s > time.time() - _HOURS_KEPT_S
    query: dict[str, Any] = {
        "start_time": start_s,
        "end_time": end_s,
        "bucket_width": _WIDTHS[period or ("hour" if in_hours else "day")],
        "group_by": ",".join(_GROUPS[name] for name in groups),
        "api_key_ids": key,
        "models": model,
        "user_ids": user,
    }
    server = Server(url, api_key)
    if as_csv:
        with server.open("GET", f"{_PATH}.csv", **query) as reply:
            shutil.copyfileobj(reply, sys.stdout.buffer)
        return
    buckets = list(_buckets(server, query))
    rows = _sums(buckets, groups, period)
    # The ledger answers in whole buckets, and only as far back as it keeps them.
    covered = (buckets[0]["start_time"], buckets[-1]["end_time"]) if buckets else (start_s, end_s)
    if as_json:
        print_json({"start_time": covered[0], "end_time": covered[1], "data": rows})
        return
    print(
        f"From {spelt(covered[0])} to {spelt(covered[1]) or 'now'} UTC"
        + ("" if rows else ", nothing was used.")
    )
    if rows:
        labels = [*([period] if period else []), *groups]
        cells = ([row[name] for name in (*labels, *_TITLES)] for row in rows)
        print_table([*labels, *_TITLES.values()], cells)


def _grouping(options: list[str]) -> tuple[list[str], str | None]:
    names = list(dict.fromkeys(name.strip().lower() for option in options for name in option.split(",")))
    for name in names:
        if name not in (known := [*_GROUPS, *_WIDTHS]):
            raise ForebayError(f"--by: usage cannot be grouped by '{name}'. {suggest(name, known)}")
    if len(periods := [name for name in names if name in _WIDTHS]) > 1:
        raise ForebayError("--by: choose one of hour, day and month.")
    return [name for name in names if name in _GROUPS], next(iter(periods), None)


def _range(since: str | None, until: str | None, day: str | None) -> tuple[int, int | None]:
    if day is None:
        return parse_time(since or "30d", "--since"), parse_time(until, "--until") if until else None
    if since or until:
        raise ForebayError("Give --day, or else --since and --until.")
    start_s = parse_time(day, "--day") // _DAY_S * _DAY_S
    return start_s, start_s + _DAY_S


def _buckets(server: Server, query: dict[str, Any]) -> Iterator[dict[str, Any]]:
    page: dict[str, Any] = {"has_more": True, "next_page": None}
    while page["has_more"]:
        page = server.call("GET", _PATH, **query, page=page["next_page"])
        yield from page["data"]


def _sums(buckets: list[dict[str, Any]], groups: list[str], period: str | None) -> list[dict[str, Any]]:
    sums: defaultdict[tuple[Any, ...], Counter[str]] = defaultdict(Counter)
    for bucket in buckets:
        when = str(spelt(bucket["start_time"]))[: _SPELT_CHARS[period]] if period else ""
        for result in bucket["results"]:
            figures = {name: value for name, value in result.items() if type(value) in (int, float)}
            sums[when, *(result[_GROUPS[name]] for name in groups)].update(figures)
    heaviest_first = sorted(
        sums.items(), key=lambda row: (row[0][0], -row[1]["input_tokens"] - row[1]["output_tokens"])
    )
    return [
        ({period: when} if period else {}) | dict(zip(groups, labels, strict=True)) | dict(figures)
        for (when, *labels), figures in heaviest_first
    ]
