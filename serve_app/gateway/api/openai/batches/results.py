"""A batch's results: one stored event for each line, copied into two files at the end."""

import secrets
from typing import Any

import msgspec
from msgspec import Raw, Struct, to_builtins

from serve_app.core.errors import ForebayError
from serve_app.gateway.api.http.errors import openai_body, status_of
from serve_app.gateway.api.openai.batches.lines import Line
from serve_app.gateway.api.openai.batches.shapes import batch_of
from serve_app.gateway.jobs.attempt import Run
from serve_app.gateway.jobs.files import FileWriter
from serve_app.gateway.jobs.job import new_id
from serve_app.gateway.jobs.runner import Jobs
from serve_app.gateway.jobs.store import change_all

_OUTPUT, _ERROR = b"output", b"error"


class _Reply(Struct):
    model: str | None = None
    usage: dict[str, Any] | None = None


_read_reply = msgspec.json.Decoder(_Reply).decode


class Results:
    """An event is `FILE INDEX JSON`. It is stored in one write with the counts, so they always agree."""

    def __init__(self, run: Run) -> None:
        self._run, self.charges = run, run.charges
        batch = batch_of(run.job)
        self.counts, self._usage, self._model = batch.request_counts, batch.usage, batch.model

    @property
    def remaining(self) -> int:
        return self.counts.total - self.counts.completed - self.counts.failed

    async def answered(self) -> bytearray:
        """For each request, whether an earlier attempt stored its result."""
        answered = bytearray(self.counts.total)
        async for event in self._run.stored():
            answered[int(event.split(b" ", 2)[1])] = True
        return answered

    async def succeed(self, index: int, line: Line, body: bytes, ignored: list[str]) -> None:
        reply = _read_reply(body)
        self._usage.add(reply.usage or {})
        self._model = self._model or reply.model
        self.counts.completed += 1
        named = {"ignored": ignored} if ignored else {}
        await self._add(_OUTPUT, index, line, _response(200, body) | named, None)

    async def fail(self, index: int, line: Line, error: ForebayError, *, tried: bool = True) -> None:
        self.counts.failed += 1
        response = _response(status_of(error), openai_body(error)) if tried else None
        fault = {"code": error.code, "message": str(error), "line": line.number}
        await self._add(_ERROR, index, line, response, fault)

    async def write_files(self, files: Jobs, keep_s: float) -> None:
        run, counts = self._run, {_OUTPUT: self.counts.completed, _ERROR: self.counts.failed}
        await change_all(files.store, run.job.details.get("result_files", {}).values(), lambda _: None)
        # Noted first, so that the next attempt can remove what this one leaves.
        ids = {kind: new_id("file-") for kind, count in counts.items() if count}
        await run.append(result_files={f"{kind.decode()}_file_id": one for kind, one in ids.items()})
        await run.flush()
        writers = {
            kind: FileWriter(files, one, run.job.key_name, run.job.deployment, bounded=False)
            for kind, one in ids.items()
        }
        async for event in run.stored():
            kind, _, result = event.split(b" ", 2)
            await writers[kind].write(result + b"\n")
        for kind, writer in writers.items():
            filename = f"{run.job.id}_{kind.decode()}.jsonl"
            await writer.finish(keep_s, filename=filename, purpose="batch_output")

    async def _add(self, kind: bytes, index: int, line: Line, response: object, error: object) -> None:
        result = {
            "id": new_id("batch_req_"),
            "custom_id": line.custom_id,
            "response": response,
            "error": error,
        }
        await self._run.append(
            b"%b %d %b" % (kind, index, msgspec.json.encode(result)),
            request_counts=to_builtins(self.counts),
            usage=to_builtins(self._usage),
            model=self._model,
        )


def _response(status: int, body: bytes) -> dict[str, Any]:
    return {"status_code": status, "request_id": f"req_{secrets.token_hex(12)}", "body": Raw(body)}
