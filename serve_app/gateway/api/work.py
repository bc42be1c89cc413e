"""`/work`: every key's unfinished jobs, background responses and batches, for operators. No prompt shows."""

import asyncio
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request
from msgspec import Struct
from starlette.responses import Response

from serve_app.core.errors import NotFound
from serve_app.gateway.api.http.errors import plain_form
from serve_app.gateway.api.http.exchange import json_reply
from serve_app.gateway.api.http.openapi import describe
from serve_app.gateway.frontend.names import base_name
from serve_app.gateway.frontend.service import Service
from serve_app.gateway.jobs.job import Job, Kind
from serve_app.gateway.jobs.stored import Stored

ERROR_FORMS = {"/work": plain_form}


class WorkItem(Struct):
    id: str
    kind: Kind
    key_name: str
    model: str | None
    status: Literal["waiting", "running", "cancelling", "cancelled", "finished"]
    created_at: int


class WorkList(Struct):
    data: list[WorkItem]
    has_more: bool


def _shown(job: Job) -> WorkItem:
    model = base_name(job.model) or job.details.get("model")
    item = WorkItem(job.id, job.kind, job.key_name, model, "waiting", int(job.queued_at))
    if job.finished:
        item.status = "cancelled" if job.status == "CANCELLED" else "finished"
    elif "cancelling_at" in job.details:
        item.status = "cancelling"
    elif job.runner:
        item.status = "running"
    return item


def router(service: Service, stored: Stored) -> APIRouter:
    routes = APIRouter(tags=["Monitoring"], default_response_class=Response)

    @routes.get("/work", openapi_extra=describe(reply=WorkList))
    async def list_work(
        request: Request, key_name: str | None = None, limit: Annotated[int, Query(ge=1, le=10_000)] = 1000
    ) -> Response:
        """The unfinished batches, jobs and background responses of every key, or of one, oldest first."""
        service.keys.require_operator(request.state.key_name, "list other keys' work")
        found: list[Job] = []
        for jobs in stored.working:
            records = await asyncio.gather(*map(jobs.find, await jobs.unfinished(key_name, limit + 1)))
            found += (job for job in records if job and key_name in (None, job.key_name))
        found.sort(key=lambda job: job.queued_at)
        return json_reply(WorkList(list(map(_shown, found[:limit])), len(found) > limit))

    @routes.post("/work/{work_id}/cancel", openapi_extra=describe(reply=WorkItem))
    async def cancel_work(request: Request, work_id: str) -> Response:
        """Cancel any key's work, as its owner could."""
        service.keys.require_operator(request.state.key_name, "cancel other keys' work")
        for jobs in stored.working:
            if job := await jobs.find(work_id):
                return json_reply(_shown(await jobs.cancel(job.id, job.key_name)))
        raise NotFound("No batch, job or response has that id. GET /work lists those that are unfinished.")

    return routes
