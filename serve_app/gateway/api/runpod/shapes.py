"""The bodies and replies of RunPod's job API."""

from typing import Any, ClassVar, Self

from msgspec import Struct
from pydantic import Field, SkipValidation

from serve_app.core.errors import InvalidRequest
from serve_app.gateway.api.http.fields import Body, LenientBody, ModelHint, Number
from serve_app.gateway.api.runpod.job_input import JobInput, SamplingParams
from serve_app.gateway.api.runpod.steps import Output
from serve_app.gateway.jobs.job import JobStatus

_WEEK_MS = 7 * 24 * 3600 * 1000
_REFUSED = {
    "webhook": "Poll /status or /stream for the result.",
    "webhookV2": "Poll /status or /stream for the result.",
    "s3Config": "Read the output from /status.",
}


class Policy(Body):
    unsupported: ClassVar[dict[str, str]] = {"lowPriority": "Use an API key with a lower priority."}

    execution_timeout_ms: Number = Field(600_000, alias="executionTimeout", gt=0, le=_WEEK_MS)
    """How long the job may run, from its first token."""
    ttl_ms: Number = Field(86_400_000, alias="ttl", gt=0, le=_WEEK_MS)
    """How long the job is kept while unfinished."""


class JobSubmission(LenientBody):
    # As on RunPod, a bad input is accepted and fails its job.
    input: SkipValidation[JobInput]
    policy: Policy = Field(default_factory=lambda: Policy.parse({}))
    model: ModelHint = None

    @classmethod
    def parse(cls, document: dict[str, Any]) -> Self:
        for name, instead in _REFUSED.items():
            if document.get(name):
                raise InvalidRequest(f"'{name}' is not supported. {instead}", name)
        for name in (JobInput.wire_names() | SamplingParams.wire_names()) - cls.wire_names():
            if document.get(name) is not None:
                raise InvalidRequest(f"'{name}' has no effect here. Put it inside 'input'.", name)
        if isinstance(policy := document.get("policy"), dict) and policy.get("lowPriority") is False:
            document = {**document, "policy": {**policy, "lowPriority": None}}
        return super().parse(document)


class Receipt(Struct):
    id: str
    status: JobStatus


class JobReport(Receipt, rename="camel", omit_defaults=True):
    delay_time: int | None = None
    execution_time: int | None = None
    output: list[Output] | None = None
    error: str | None = None


class StreamedYield(Struct):
    output: Output


class StreamedYields(Struct, omit_defaults=True):
    status: JobStatus
    stream: list[StreamedYield]
    error: str | None = None


class Purged(Struct):
    removed: int
    status: str = "completed"


class JobCounts(Struct, rename="camel"):
    completed: int
    failed: int
    in_progress: int
    in_queue: int
    retried: int


class WorkerCounts(Struct):
    idle: int
    running: int


class Health(Struct):
    jobs: JobCounts
    workers: WorkerCounts
