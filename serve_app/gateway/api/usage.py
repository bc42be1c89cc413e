"""The ledger in the shape of OpenAI's usage and costs APIs, and as CSV. A client sees only its own key."""

import asyncio
import csv
import io
import re
from collections.abc import AsyncGenerator, Callable, Collection, Iterator, Mapping
from contextlib import aclosing
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, Literal
from weakref import WeakValueDictionary

from fastapi import APIRouter, Request
from msgspec import Raw, Struct
from msgspec.json import encode
from starlette.responses import Response

from serve_app.config.base import suggest
from serve_app.core.errors import Forbidden, InvalidRequest, NotFound
from serve_app.gateway.accounts.block import Block, Labels
from serve_app.gateway.accounts.counts import FIGURES
from serve_app.gateway.accounts.periods import KEPT_DAYS, Period, Width, spelt
from serve_app.gateway.api.http.body import name_ignored
from serve_app.gateway.api.http.errors import OpenAIError
from serve_app.gateway.api.http.exchange import json_reply
from serve_app.gateway.api.http.openapi import describe
from serve_app.gateway.frontend.service import Service
from serve_app.gateway.jobs.stored import Stored

_KINDS = {
    "generate": "completions",
    "embed": "embeddings",
    "rerank": "rerank",
    "transcribe": "audio_transcriptions",
}
"""By a model's task."""
_NEVER_SERVED = (
    *("audio_speeches", "code_interpreter_sessions", "decisions"),
    *("file_search_calls", "images", "moderations", "vector_stores", "web_search_calls"),
)
_FIGURE_NAMES = {"requests": "num_model_requests", "cached_tokens": "input_cached_tokens"}
_FIGURE_NAMES["audio_seconds"] = "seconds"
_FIELDS = [_FIGURE_NAMES.get(name, name) for name in FIGURES]
_COLUMNS = [*_FIELDS[3:], *_FIELDS[:3]]  # the counts first

_GROUPS = {"api_key_id": "key", "model": "model", "kind": "kind", "batch": "batch", "user_id": "user"}
_OPENAI_GROUPS = ("project_id", "service_tier", "api_source", "completion_window", "model_family")
_FILTERS = {"api_key_ids": "key", "models": "model", "line_items": "model", "user_ids": "user"}
_PARAMETERS = ["start_time", "end_time", "bucket_width", "limit", "page", "group_by", "batch", *_FILTERS]
_LIMITS: dict[Width, tuple[int, int]] = {"1h": (24, 168), "1d": (7, 180), "1mo": (12, 60)}  # default, most
_LAST_TIME = 2**33
_QUERIES_AT_ONCE = 2
_PAGE_RESULTS, _CSV_ROWS = 50_000, 1_000_000
# Spreadsheets split cells at these too, depending on the locale.
_FORMULA = re.compile(r"(^|[,;\t\r\n])(?=[\s\"]*[=+\-@\uff1d\uff0b\uff0d\uff20])")


class UsageBucket(Struct):
    object: Literal["bucket"]
    start_time: int
    end_time: int
    results: list[dict[str, Any]]


class UsagePage(Struct):
    object: Literal["page"]
    data: list[UsageBucket]
    has_more: bool
    next_page: str | None


@dataclass
class _Query:
    caller: str
    first: Period
    end: int
    limit: int
    wanted: dict[str, Collection[str]]
    by: set[str]

    def periods(self) -> Iterator[Period]:
        period = self.first
        while period.start < self.end:
            yield period
            period = Period(period.width, period.end)


def _read_query(request: Request, service: Service, default_groups: Collection[str] = ()) -> _Query:
    given: dict[str, list[str]] = {}
    for name, value in request.query_params.multi_items():
        # A filter that went unheeded would give a wrong total.
        if (name := name.removesuffix("[]")[:64]) not in _PARAMETERS:
            raise InvalidRequest(f"There is no parameter '{name}' here. {suggest(name, _PARAMETERS)}", name)
        given.setdefault(name, []).append(value)

    def number(name: str, default: int | None, least: int = 0, most: int = _LAST_TIME) -> int:
        text = given.get(name, [str(default)])[-1]
        if not re.fullmatch(r"[0-9]{1,18}", text) or not least <= int(text) <= most:
            meaning = "a time in Unix seconds" if name.endswith("_time") else f"from {least} to {most}"
            raise InvalidRequest(f"'{name}' must be given as a whole number, {meaning}.", name)
        return int(text)

    width = next((one for one in KEPT_DAYS if one == given.get("bucket_width", ["1d"])[-1]), None)
    if width is None:
        raise InvalidRequest("'bucket_width' must be 1h, 1d or 1mo. Minutes are not kept.", "bucket_width")
    now = service.ledger.clock()
    start, end = number("start_time", None), number("end_time", _LAST_TIME)
    if end <= start:
        raise InvalidRequest("'end_time' must be later than 'start_time'.", "end_time")
    first = max(Period.at(width, max(start, number("page", 0))), Period.oldest(width, now))

    groups = [name for text in given.get("group_by", default_groups) for name in text.split(",") if name]
    known = _GROUPS | {"line_item": "model"}
    for name in set(groups).difference(known, _OPENAI_GROUPS):
        raise InvalidRequest(
            f"Usage cannot be grouped by '{name[:64]}'. {suggest(name, list(known))}", "group_by"
        )
    name_ignored(request, (f"group_by.{name}" for name in groups if name not in known))

    wanted: dict[str, Collection[str]] = {
        _FILTERS[name]: set(given[name]) for name in _FILTERS.keys() & given
    }
    if batch := given.get("batch"):
        if batch[-1].lower() not in ("true", "false"):
            raise InvalidRequest("'batch' must be true or false.", "batch")
        wanted["batch"] = ["batch" if batch[-1].lower() == "true" else ""]
    own = request.state.key_name
    if not service.keys.is_operator(own) and wanted.setdefault("key", {own}) != {own}:
        raise Forbidden(f"The key '{own}' is a client's, so it may read only its own usage.")
    limit = number("limit", _LIMITS[width][0], 1, _LIMITS[width][1])
    return _Query(
        own, first, min(end, int(now) + 1), limit, wanted, {known[one] for one in groups if one in known}
    )


def _usage_results(block: Block, by: Collection[str], kind: str | None) -> list[dict[str, Any]]:
    name = f"organization.usage.{kind}.result" if kind else "organization.usage.result"
    return [
        {
            "object": name,
            "api_key_id": key or None,
            "model": model or None,
            "kind": _KINDS.get(task, kind),
            "batch": bool(batch) if "batch" in by else None,
            "user_id": user or None,
            **dict(zip(_FIELDS, figures, strict=True)),
        }
        for (key, model, task, batch, user), figures in block.rows()
    ]


def _cost_results(block: Block, currency: str) -> list[dict[str, Any]]:
    return [
        {
            "object": "organization.costs.result",
            "amount": {"value": float(figures[FIGURES.index("cost")]), "currency": currency},
            "api_key_id": key or None,
            "line_item": model or None,
            "user_id": user or None,
        }
        for (key, model, _, _, user), figures in block.rows()
    ]


def _csv_rows(period: Period, block: Block, by: Collection[str]) -> str:
    cells: Mapping[str, Callable[[str], str]] = {
        "kind": lambda task: _KINDS.get(task, task),
        "batch": lambda batch: str(bool(batch)).lower() if "batch" in by else "",
    }
    block.names = [
        [cells[label](name) if label in cells else _FORMULA.sub(r"\1'", name) for name in names]
        for label, names in zip(Labels._fields, block.names, strict=True)
    ]
    times, ordered = (spelt(period.start), spelt(period.end)), itemgetter(*map(_FIELDS.index, _COLUMNS))
    text = io.StringIO()
    csv.writer(text).writerows((*times, *labels, *ordered(figures)) for labels, figures in block.rows())
    return text.getvalue()


def router(service: Service, stored: Stored) -> APIRouter:
    routes = APIRouter(prefix="/v1/organization", tags=["Usage"], default_response_class=Response)
    parameters = [{"name": name, "in": "query", "required": name == "start_time"} for name in _PARAMETERS]
    listed = {"parameters": [each | {"schema": {"type": "string"}} for each in parameters]}
    paged = describe(reply=UsagePage, error=OpenAIError) | listed
    as_csv = describe(stream=("text/csv", "A header, and a row for each group."), error=OpenAIError) | listed

    # A query takes CPU from streams, so few run at once, and no key has more than one of those places.
    places, turns = asyncio.Semaphore(_QUERIES_AT_ONCE), WeakValueDictionary[str, asyncio.Lock]()

    async def blocks(query: _Query) -> AsyncGenerator[tuple[Period, Block], None]:
        stored.require("Usage is not kept here.")
        async with turns.setdefault(query.caller, asyncio.Lock()), places:
            archive = await service.ledger.settled()
            for period in query.periods():
                yield period, await archive.read(period, query.wanted, query.by)

    async def page(query: _Query, results_of: Callable[[Block], object]) -> Response:
        def bucket(period: Period, block: Block) -> Raw:
            times = {"start_time": period.start, "end_time": period.end}
            return Raw(encode({"object": "bucket", **times, "results": results_of(block)}))

        buckets: list[Any] = []
        results = 0
        async with aclosing(blocks(query)) as found:
            async for period, block in found:
                buckets.append(
                    await asyncio.to_thread(bucket, period, block) if block else bucket(period, block)
                )
                results += len(block)
                if period.end < query.end and (len(buckets) == query.limit or results > _PAGE_RESULTS):
                    return json_reply(UsagePage("page", buckets, True, str(period.end)))
        return json_reply(UsagePage("page", buckets, False, None))

    @routes.get("/usage", openapi_extra=paged)
    async def all_usage(request: Request) -> Response:
        """The usage of every kind of request together."""
        query = _read_query(request, service)
        return await page(query, lambda block: _usage_results(block, query.by, None))

    @routes.get("/usage/{kind}", openapi_extra=paged)
    async def usage_of_one_kind(request: Request, kind: str) -> Response:
        """The usage of `completions`, `embeddings`, `rerank` or `audio_transcriptions`. Others are empty."""
        if kind not in (*_KINDS.values(), *_NEVER_SERVED):
            raise NotFound(f"There is no such kind of usage. {suggest(kind, list(_KINDS.values()))}")
        query = _read_query(request, service)
        query.wanted["kind"] = [task for task, name in _KINDS.items() if name == kind]
        return await page(query, lambda block: _usage_results(block, query.by, kind))

    @routes.get("/costs", openapi_extra=paged)
    async def costs(request: Request) -> Response:
        """What the usage cost, at the prices of its time. A line item is a model."""
        query = _read_query(request, service)
        if query.by & {"kind", "batch"}:
            raise InvalidRequest("Costs can be grouped by api_key_id, line_item and user_id.", "group_by")
        return await page(query, lambda block: _cost_results(block, service.live().currency))

    @routes.get("/usage.csv", openapi_extra=as_csv)
    async def usage_as_csv(request: Request) -> Response:
        """The whole range in one file, by default in full detail. No cell can be read as a formula."""
        query, rows = _read_query(request, service, _GROUPS), 0
        name_ignored(request, {"limit"} & request.query_params.keys())
        # Excel reads a file as UTF-8 only after a byte-order mark.
        parts = ["\ufeff" + ",".join(["start_time", "end_time", *_GROUPS, *_COLUMNS]) + "\r\n"]
        async with aclosing(blocks(query)) as found:
            async for period, block in found:
                if (rows := rows + len(block)) > _CSV_ROWS:
                    raise InvalidRequest(
                        f"The file would have over {_CSV_ROWS} rows. Ask for less time, a wider "
                        "'bucket_width' or a shorter 'group_by'."
                    )
                if block:
                    parts.append(await asyncio.to_thread(_csv_rows, period, block, query.by))
        headers = {"content-disposition": 'attachment; filename="usage.csv"'}
        return Response("".join(parts), headers=headers, media_type="text/csv")

    return routes
