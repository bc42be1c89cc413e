"""RunPod's job API, as `runpod.Endpoint` calls it."""

import asyncio
from contextlib import suppress
from typing import Annotated, Any

from fastapi import APIRouter, Path, Query, Request
from msgspec.json import decode, encode
from msgspec.structs import replace
from starlette.responses import Response

from serve_app.core.errors import ForebayError, InvalidRequest
from serve_app.gateway.api.http.body import name_ignored, read_body
from serve_app.gateway.api.http.connection import WhileConnected
from serve_app.gateway.api.http.errors import ClientLeft
from serve_app.gateway.api.http.exchange import json_reply, require_model, served_model
from serve_app.gateway.api.http.openapi import describe
from serve_app.gateway.api.runpod.job_input import JobInput
from serve_app.gateway.api.runpod.shapes import (
    Health,
    JobCounts,
    JobReport,
    JobSubmission,
    Purged,
    Receipt,
    StreamedYield,
    StreamedYields,
    WorkerCounts,
)
from serve_app.gateway.api.runpod.steps import Output, Step
from serve_app.gateway.frontend.keys import may_use
from serve_app.gateway.frontend.names import Named
from serve_app.gateway.frontend.service import Service
from serve_app.gateway.jobs.job import Job
from serve_app.gateway.jobs.runner import Jobs
from serve_app.gateway.jobs.store import change
from serve_app.gateway.jobs.stored import Stored

Endpoint = Annotated[
    str, Path(min_length=1, max_length=256, description="Any id. One that names a model selects it.")
]
WaitMs = Annotated[float, Query(ge=0, le=300_000, description="How long to wait, in milliseconds.")]


def router(service: Service, stored: Stored) -> APIRouter:
    # A model's name, and so an endpoint id, may hold slashes.
    routes = APIRouter(prefix="/v2/{endpoint:path}", tags=["RunPod"], default_response_class=Response)

    @routes.post("/run", openapi_extra=describe(JobSubmission, Receipt))
    async def run(request: Request, endpoint: Endpoint) -> Response:
        """Store a job. It runs even if this server restarts."""
        job = await _submit(service, stored.jobs, request, endpoint)
        return json_reply(Receipt(job.id, job.status))

    @routes.post("/runsync", openapi_extra=describe(JobSubmission, JobReport))
    async def runsync(request: Request, endpoint: Endpoint, wait: WaitMs = 90_000) -> Response:
        """Store a job and wait for it. If the wait runs out, the job goes on."""
        job = await _submit(service, stored.jobs, request, endpoint)
        try:
            async with WhileConnected(request.receive):
                job = await stored.jobs.wait(job.id, job.key_name, wait / 1000)
        except (ClientLeft, asyncio.CancelledError):
            # Nobody has learned the job's id, so nobody could fetch its result.
            await asyncio.shield(_abandon(stored.jobs, job))
            raise
        return await _report(stored.jobs, job)

    @routes.get("/status/{job_id}", openapi_extra=describe(reply=JobReport))
    @routes.post("/status/{job_id}", openapi_extra=describe(reply=JobReport))
    async def status(request: Request, endpoint: Endpoint, job_id: str) -> Response:
        """A job's state, and once it has completed, all of its yields."""
        return await _report(stored.jobs, await stored.jobs.get(job_id, request.state.key_name))

    @routes.get("/stream/{job_id}", openapi_extra=describe(reply=StreamedYields))
    @routes.post("/stream/{job_id}", openapi_extra=describe(reply=StreamedYields))
    async def stream(request: Request, endpoint: Endpoint, job_id: str) -> Response:
        """The yields that no earlier call has taken."""
        job, outputs = await _take_new_outputs(stored.jobs, job_id, request.state.key_name)
        return json_reply(
            StreamedYields(job.status, [StreamedYield(output) for output in outputs], job.error)
        )

    @routes.post("/cancel/{job_id}", openapi_extra=describe(reply=Receipt))
    async def cancel(request: Request, endpoint: Endpoint, job_id: str) -> Response:
        """Stop a job. One that has finished keeps its status."""
        job = await stored.jobs.cancel(job_id, request.state.key_name)
        return json_reply(Receipt(job.id, job.status))

    @routes.post("/retry/{job_id}", openapi_extra=describe(reply=Receipt))
    async def retry(request: Request, endpoint: Endpoint, job_id: str) -> Response:
        """Run a failed or timed-out job again from the start."""
        job = await _retry(stored.jobs, job_id, request.state.key_name)
        return json_reply(Receipt(job.id, job.status))

    @routes.post("/purge-queue", openapi_extra=describe(reply=Purged))
    async def purge_queue(request: Request, endpoint: Endpoint) -> Response:
        """Remove this key's jobs at this endpoint that have not started."""
        return json_reply(Purged(await _purge(stored.jobs, request.state.key_name, endpoint)))

    @routes.get("/health", openapi_extra=describe(reply=Health))
    async def endpoint_health(request: Request, endpoint: Endpoint) -> Response:
        """This key's stored jobs at this endpoint, and the replicas of the endpoint's model."""
        index, key_name = stored.jobs.index, request.state.key_name

        async def count(status: str) -> int:
            return await index.count("status", key_name, endpoint, status)

        counts = JobCounts(
            completed=await count("COMPLETED"),
            failed=await count("FAILED") + await count("TIMED_OUT"),
            in_progress=await count("IN_PROGRESS"),
            in_queue=await count("IN_QUEUE"),
            retried=await index.count("retried", key_name, endpoint),
        )
        return json_reply(Health(counts, _workers(service, endpoint, key_name)))

    return routes


async def _submit(service: Service, jobs: Jobs, request: Request, endpoint: str) -> Job:
    limits = service.live().limits

    def parse(document: dict[str, Any]) -> tuple[JobSubmission, JobInput, bytes]:
        submission = JobSubmission.parse(document)
        try:
            body = JobInput.read(submission.input)
        except InvalidRequest:
            body = JobInput.read({})  # the job will fail with this error when it runs
        return submission, body, encode(submission.input)

    submission, body, job_input = await read_body(request, limits, parse)
    name_ignored(request, body.ignored)
    named = _chosen(service, request.state.key_name, endpoint, body.model, submission.model)
    request.state.model = service.served(named.name, request.state.key_name).settings.name
    if named.adapter:
        await service.adapters.current(named.adapter)
    return await jobs.submit(
        job_input,
        key_name=request.state.key_name,
        endpoint=endpoint,
        model=named.stored_name,
        ttl_s=submission.policy.ttl_ms / 1000,
        execution_timeout_s=submission.policy.execution_timeout_ms / 1000,
        generations=min(max(1, body.sampling_params.n, body.sampling_params.best_of or 1), limits.choices),
    )


def _chosen(service: Service, key_name: str, endpoint: str, *hints: object) -> Named:
    """The first that the endpoint id or the body names. An adapter is never passed over."""
    in_body = [found for hint in hints if (found := served_model(service, hint, key_name))]
    must_be_name = not any(each.adapter for each in in_body) and service.names.may_be_mistyped(endpoint)
    selects = service.names.singles_out(endpoint) if in_body else service.names.find(endpoint)
    named = [require_model(service, endpoint, key_name), *in_body] if must_be_name or selects else in_body
    if (adapter := next((each for each in named if each.adapter), None)) is None:
        return named[0] if named else service.named(None)
    if other := next((each for each in named if each.name not in (adapter.name, adapter.model.name)), None):
        raise InvalidRequest(f"The job names both '{adapter.name}' and '{other.name}'. Name one.", "model")
    return adapter


async def _abandon(jobs: Jobs, job: Job) -> None:
    with suppress(ForebayError):
        await jobs.cancel(job.id, job.key_name)


async def _report(jobs: Jobs, job: Job) -> Response:
    report = JobReport(job.id, job.status, error=job.error)
    if job.delay_s is not None:
        report.delay_time = round(job.delay_s * 1000)
        report.execution_time = round(job.execution_s * 1000)
    # The SDK returns any `output` as the result, so a partial one stays out.
    if job.status == "COMPLETED":
        report.output = await _outputs(jobs, job)
    return json_reply(report)


def _workers(service: Service, endpoint: str, key_name: str) -> WorkerCounts:
    """A model that is hidden from the key counts as an unknown id, which means the default model."""
    meant = filter(None, (service.names.find(endpoint), service.named(None)))
    name = next((named.model.name for named in meant if may_use(service.live(), key_name, named)), None)
    replicas = [r for model in service.backend.status().models if model.name == name for r in model.replicas]
    return WorkerCounts(
        idle=sum(replica.state == "running" and not replica.running for replica in replicas),
        running=sum(replica.running > 0 for replica in replicas),
    )


async def _outputs(jobs: Jobs, job: Job, start: int = 0) -> list[Output]:
    steps = await jobs.store.steps(job.id, start, job.steps)
    return [decode(step, type=Step).output for step in steps]


async def _take_new_outputs(jobs: Jobs, job_id: str, key_name: str) -> tuple[Job, list[Output]]:
    """Each output goes to one caller only, whichever gateway is asked."""
    # Read first: once the cursor has moved, a failure of the store would lose them.
    seen = await jobs.get(job_id, key_name)
    unread = await _outputs(jobs, seen, seen.streamed)

    def handed_out(job: Job) -> Job:
        same_run = job.retries == seen.retries
        return replace(job, streamed=max(job.streamed, seen.steps)) if same_run else job

    old, new = await jobs.change(job_id, key_name, handed_out)
    # The job as it was read, since a client stops asking when it hears that the job has finished.
    return seen, unread[old.streamed - seen.streamed :] if new.retries == seen.retries else []


async def _retry(jobs: Jobs, job_id: str, key_name: str) -> Job:
    def retried(job: Job) -> Job:
        if job.status not in ("FAILED", "TIMED_OUT"):
            raise InvalidRequest(f"Only a failed or timed-out job can be retried. This is {job.status}.")
        return job.retried(jobs.now())

    _, job = await jobs.change(job_id, key_name, retried)
    jobs.claims.look()
    return job


async def _purge(jobs: Jobs, key_name: str, endpoint: str) -> int:
    """Remove the jobs that have not started, and count them."""
    removed = 0
    # Newest first: the oldest would free places that the rest then took.
    for job_id in reversed(await jobs.index.ids("status", key_name, endpoint, "IN_QUEUE")):
        changed = await change(jobs.store, job_id, lambda job: None if job.status == "IN_QUEUE" else job)
        if changed and changed[1] is None:
            removed += 1
            jobs.claims.drop(job_id)
    return removed
