"""The body and the reply of the Batch API. A stored batch's `details` are fields of that reply."""

from typing import Annotated, Any, Literal

from msgspec import Struct, convert, field
from pydantic import BeforeValidator, Field

from serve_app.core.errors import InvalidRequest
from serve_app.gateway.api.http.fields import Body, described_as
from serve_app.gateway.api.openai.listing import ExpiresAfter
from serve_app.gateway.jobs.job import Job

Endpoint = Literal["/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/responses"]
Ending = Literal["completed", "expired", "cancelled", "failed"]

_UNITS_S = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_Metadata = dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]]


def full_path(path: object) -> object:
    """Azure's clients, and its files, leave out the `/v1`."""
    return "/v1/" + path.strip("/").removeprefix("v1/") if isinstance(path, str) else path


class BatchRequest(Body):
    input_file_id: str
    endpoint: Annotated[Endpoint, BeforeValidator(full_path)]
    """The `/v1` may be left out."""
    completion_window: Annotated[
        str, Field(pattern=r"^[1-9][0-9]{0,6}[smhd]$"), described_as("a time such as 24h, 90m or 7d")
    ] = "24h"
    """The time to finish in, such as `24h`, `90m` or `7d`."""
    metadata: _Metadata | None = Field(None, max_length=16)
    output_expires_after: ExpiresAfter | None = None

    def window_s(self, longest_s: float) -> int:
        window_s = int(self.completion_window[:-1]) * _UNITS_S[self.completion_window[-1]]
        if window_s > max(longest_s, _UNITS_S["d"]):
            raise InvalidRequest(
                f"'completion_window' is {window_s} s, and files are kept for {longest_s:.0f} s. "
                "Shorten it, or raise jobs.file_ttl_s.",
                "completion_window",
            )
        return window_s


class RequestCounts(Struct):
    total: int = 0
    completed: int = 0
    failed: int = 0


class InputDetails(Struct):
    cached_tokens: int = 0


class OutputDetails(Struct):
    reasoning_tokens: int = 0


class BatchUsage(Struct):
    input_tokens: int = 0
    output_tokens: int = 0
    total_tokens: int = 0
    input_tokens_details: InputDetails = field(default_factory=InputDetails)
    output_tokens_details: OutputDetails = field(default_factory=OutputDetails)

    def add(self, usage: dict[str, Any]) -> None:
        """Add a reply's `usage`, in the words of chat or of responses."""

        def either(ours: str, chats: str) -> Any:
            return usage.get(ours) or usage.get(chats)

        self.input_tokens += either("input_tokens", "prompt_tokens") or 0
        self.output_tokens += either("output_tokens", "completion_tokens") or 0
        self.total_tokens = self.input_tokens + self.output_tokens
        inputs = either("input_tokens_details", "prompt_tokens_details") or {}
        outputs = either("output_tokens_details", "completion_tokens_details") or {}
        self.input_tokens_details.cached_tokens += inputs.get("cached_tokens") or 0
        self.output_tokens_details.reasoning_tokens += outputs.get("reasoning_tokens") or 0


class BatchError(Struct):
    code: str
    message: str


class BatchErrors(Struct):
    data: list[BatchError]
    object: Literal["list"] = "list"


class BatchObject(Struct, kw_only=True):
    id: str
    object: Literal["batch"] = "batch"
    endpoint: Endpoint
    input_file_id: str
    completion_window: str
    status: Literal["validating", "in_progress", "finalizing", "cancelling"] | Ending = "validating"
    model: str | None = None
    errors: BatchErrors | None = None
    output_file_id: str | None = None
    error_file_id: str | None = None
    created_at: int
    expires_at: int
    in_progress_at: int | None = None
    finalizing_at: int | None = None
    cancelling_at: int | None = None
    completed_at: int | None = None
    expired_at: int | None = None
    cancelled_at: int | None = None
    failed_at: int | None = None
    request_counts: RequestCounts = field(default_factory=RequestCounts)
    usage: BatchUsage = field(default_factory=BatchUsage)
    metadata: dict[str, str] | None = None


def batch_of(job: Job) -> BatchObject:
    fields: dict[str, Any] = job.details | {
        "id": job.id,
        "endpoint": job.endpoint,
        "created_at": int(job.queued_at),
    }
    if job.finished:
        ending = fields["ending"] if job.status == "COMPLETED" else "failed"
        fields |= {"status": ending, f"{ending}_at": fields.get("ended_at", int(job.queued_at))}
        if job.error:
            fields["errors"] = {"data": [{"code": "batch_failed", "message": job.error}]}
        else:
            fields |= fields.get("result_files", {})
    elif phase := next((p for p in ("cancelling", "finalizing", "in_progress") if f"{p}_at" in fields), None):
        fields["status"] = phase
    return convert(fields, BatchObject)
