"""`/v1/files`."""

import asyncio
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request
from msgspec import Struct
from starlette.responses import Response, StreamingResponse

from serve_app.gateway.api.http.errors import OpenAIError
from serve_app.gateway.api.http.exchange import json_reply
from serve_app.gateway.api.http.fields import Body
from serve_app.gateway.api.http.form import FormLimit, receive_form
from serve_app.gateway.api.http.openapi import describe
from serve_app.gateway.api.openai.listing import ExpiresAfter, Page, check_count, keep_s, page_of
from serve_app.gateway.frontend.service import Service
from serve_app.gateway.jobs.files import FileWriter, delete_file, get_file, is_listed
from serve_app.gateway.jobs.job import Job, new_id
from serve_app.gateway.jobs.store import read_events
from serve_app.gateway.jobs.stored import Stored

_HOW = "Send multipart/form-data with 'purpose' and 'file', as in: curl -F purpose=batch -F file=@batch.jsonl"
_BINARY = {"schema": {"type": "string", "format": "binary"}}
_FORM = {
    "type": "object",
    "required": ["file", "purpose"],
    "properties": {
        "file": _BINARY["schema"],
        "purpose": {"enum": ["batch"]},
        "expires_after[anchor]": {"enum": ["created_at"]},
        "expires_after[seconds]": {"type": "integer"},
    },
}


class Upload(Body):
    purpose: Literal["batch"]
    expires_after: ExpiresAfter | None = None


class FileObject(Struct, kw_only=True):
    id: str
    object: Literal["file"] = "file"
    bytes: int
    created_at: int
    expires_at: int
    filename: str
    purpose: str
    status: Literal["processed"] = "processed"


class Deleted(Struct):
    id: str
    object: Literal["file"] = "file"
    deleted: bool = True


def _shown(file: Job) -> FileObject:
    return FileObject(
        id=file.id,
        bytes=file.step_bytes,
        created_at=int(file.queued_at),
        expires_at=int(file.details["until"]),
        filename=file.details["filename"],
        purpose=file.details["purpose"],
    )


def router(service: Service, stored: Stored) -> APIRouter:
    routes = APIRouter(tags=["OpenAI"], default_response_class=Response)
    settings, one_file = service.settings.jobs, describe(reply=FileObject, error=OpenAIError)
    form = {"requestBody": {"required": True, "content": {"multipart/form-data": {"schema": _FORM}}}}

    @routes.post("/v1/files", openapi_extra=one_file | form)
    async def upload_file(request: Request) -> Response:
        """Store a batch's input: JSON Lines, with one request a line."""
        files, key_name = stored.files, request.state.key_name
        await check_count(files, "owned", key_name, settings.files_per_key, "files", "files_per_key")
        file = FileWriter(files, new_id("file-"), key_name, await files.index.deployment.name(), bounded=True)
        try:
            limit = FormLimit(settings.file_bytes, "jobs.file_bytes", _HOW)
            form = await receive_form(request, file, limit, service.live().limits.body_timeout_s)
            upload = Upload.parse(form.fields)
            for_s = keep_s(upload.expires_after, files, "expires_after")
            written = await file.finish(for_s, filename=form.filename, purpose=upload.purpose)
            return json_reply(_shown(written))
        except BaseException:
            await asyncio.shield(file.discard())
            raise

    @routes.get("/v1/files", openapi_extra=describe(reply=Page[FileObject], error=OpenAIError))
    async def list_files(
        request: Request,
        after: str | None = None,
        limit: Annotated[int, Query(ge=1, le=10_000)] = 10_000,
        order: Literal["asc", "desc"] = "desc",
        purpose: str | None = None,
    ) -> Response:
        """This key's files."""

        def wanted(file: Job) -> FileObject | None:
            listed = is_listed(file, stored.files.now()) and purpose in (None, file.details["purpose"])
            return _shown(file) if listed else None

        key_name, newest_first = request.state.key_name, order == "desc"
        return json_reply(
            await page_of(stored.files, key_name, wanted, after=after, limit=limit, newest_first=newest_first)
        )

    @routes.get("/v1/files/{file_id}", openapi_extra=one_file)
    async def retrieve_file(request: Request, file_id: str) -> Response:
        """A file's name, size and expiry."""
        return json_reply(_shown(await get_file(stored.files, file_id, request.state.key_name)))

    @routes.get(
        "/v1/files/{file_id}/content",
        openapi_extra=describe(stream=("application/octet-stream", "The file's bytes."), error=OpenAIError),
    )
    async def download_file(request: Request, file_id: str) -> Response:
        """A file's bytes, as they were uploaded or written."""
        file = await get_file(stored.files, file_id, request.state.key_name)
        # With the length, a client can tell a download that broke off.
        headers = {"content-length": str(file.step_bytes), "x-content-type-options": "nosniff"}
        pieces = read_events(stored.files.store, file)
        return StreamingResponse(pieces, 200, headers, "application/octet-stream")

    @routes.delete("/v1/files/{file_id}", openapi_extra=describe(reply=Deleted, error=OpenAIError))
    async def remove_file(request: Request, file_id: str) -> Response:
        """Delete a file. A batch that reads it still finishes."""
        await delete_file(stored.files, file_id, request.state.key_name)
        return json_reply(Deleted(file_id))

    return routes
