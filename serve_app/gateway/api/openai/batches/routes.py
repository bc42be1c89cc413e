"""`/v1/batches`."""

import math
from typing import Annotated

from fastapi import APIRouter, Query, Request
from msgspec.json import encode
from starlette.responses import Response

from serve_app.core.errors import InvalidRequest, QueueFull
from serve_app.gateway.api.http.body import read_body
from serve_app.gateway.api.http.errors import OpenAIError
from serve_app.gateway.api.http.exchange import json_reply
from serve_app.gateway.api.http.openapi import describe
from serve_app.gateway.api.openai.batches.feed import default_model
from serve_app.gateway.api.openai.batches.shapes import BatchObject, BatchRequest, batch_of
from serve_app.gateway.api.openai.listing import Page, check_count, keep_s, page_of
from serve_app.gateway.frontend.service import Service
from serve_app.gateway.jobs.files import get_file, hold_file
from serve_app.gateway.jobs.job import Job, new_id
from serve_app.gateway.jobs.stored import Stored


async def _create(service: Service, stored: Stored, body: BatchRequest, key_name: str) -> Job:
    batches, files, settings = stored.batches, stored.files, service.settings.jobs
    window_s = body.window_s(settings.file_ttl_s)
    results_keep_s = keep_s(body.output_expires_after, files, "output_expires_after")
    file = await get_file(files, body.input_file_id, key_name)
    if file.details["purpose"] != "batch":
        raise InvalidRequest(
            "'input_file_id' names a batch's results. Upload a file of requests.", "input_file_id"
        )
    await check_count(batches, "owned", key_name, settings.files_per_key, "stored batches", "files_per_key")
    limit = settings.unfinished_batches
    await check_count(batches, "unfinished", key_name, limit, "unfinished batches", "unfinished_batches")
    await files.room.check(key_name, 0, file.step_bytes)
    # Past its window it still has results to hand out, even if the server was down until much later.
    batch_id, now, ttl_s = new_id("batch_"), batches.now(), window_s + settings.file_ttl_s
    if not await hold_file(files, file.id, batch_id, now + ttl_s):
        raise files.not_found()
    details = {
        "input_file_id": file.id,
        "completion_window": body.completion_window,
        "expires_at": math.floor(now) + window_s,
        "metadata": body.metadata,
        "results_keep_s": results_keep_s,
        # What its lines mean now. Another version of the deployment may have other models.
        "models": [name for model in service.settings.models for name in model.names],
        "default_model": default_model(service, body.endpoint),
    }
    try:
        return await batches.submit(
            b"",
            id=batch_id,
            key_name=key_name,
            endpoint=body.endpoint,
            ttl_s=ttl_s,
            queued_at=now,
            input_bytes=len(encode(body.metadata or {})),
            details=details,
        )
    except QueueFull:
        await hold_file(files, file.id, batch_id, 0)
        raise


def router(service: Service, stored: Stored) -> APIRouter:
    routes = APIRouter(tags=["OpenAI"], default_response_class=Response)
    one_batch = describe(reply=BatchObject, error=OpenAIError)

    @routes.post("/v1/batches", openapi_extra=describe(BatchRequest, BatchObject, error=OpenAIError))
    async def create_batch(request: Request) -> Response:
        """Run a file of requests on idle capacity. The batch goes on even if this server restarts."""
        body = await read_body(request, service.live().limits, BatchRequest.parse)
        return json_reply(batch_of(await _create(service, stored, body, request.state.key_name)))

    @routes.get("/v1/batches", openapi_extra=describe(reply=Page[BatchObject], error=OpenAIError))
    async def list_batches(
        request: Request, after: str | None = None, limit: Annotated[int, Query(ge=1, le=100)] = 20
    ) -> Response:
        """This key's batches, the newest first."""
        return json_reply(
            await page_of(stored.batches, request.state.key_name, batch_of, after=after, limit=limit)
        )

    @routes.get("/v1/batches/{batch_id}", openapi_extra=one_batch)
    async def retrieve_batch(request: Request, batch_id: str) -> Response:
        """A batch's state and counts, and once it has ended, its files."""
        return json_reply(batch_of(await stored.batches.get(batch_id, request.state.key_name)))

    @routes.post("/v1/batches/{batch_id}/cancel", openapi_extra=one_batch)
    async def cancel_batch(request: Request, batch_id: str) -> Response:
        """Stop a batch, and keep the results so far. One that has run all its requests stays as it is."""
        return json_reply(batch_of(await stored.batches.cancel(batch_id, request.state.key_name)))

    return routes
