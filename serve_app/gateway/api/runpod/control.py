"""What only RunPod's API does with a stored job."""

import msgspec
from msgspec.structs import replace

from serve_app.core.errors import InvalidRequest
from serve_app.gateway.api.runpod.steps import Output, Step
from serve_app.gateway.jobs.job import Job
from serve_app.gateway.jobs.runner import Jobs
from serve_app.gateway.jobs.store import change


async def outputs(jobs: Jobs, job: Job, start: int = 0) -> list[Output]:
    steps = await jobs.store.steps(job.id, start, job.steps)
    return [msgspec.json.decode(step, type=Step).output for step in steps]


async def take_new_outputs(jobs: Jobs, job_id: str, key_name: str) -> tuple[Job, list[Output]]:
    """Each output goes to one caller only, whichever gateway is asked."""
    # Read first: once the cursor has moved, a failure of the store would lose them.
    seen = await jobs.get(job_id, key_name)
    unread = await outputs(jobs, seen, seen.streamed)

    def handed_out(job: Job) -> Job:
        same_run = job.retries == seen.retries
        return replace(job, streamed=max(job.streamed, seen.steps)) if same_run else job

    old, new = await jobs.change(job_id, key_name, handed_out)
    # The job as it was read, since a client stops asking when it hears that the job has finished.
    return seen, unread[old.streamed - seen.streamed :] if new.retries == seen.retries else []


async def retry(jobs: Jobs, job_id: str, key_name: str) -> Job:
    def retried(job: Job) -> Job:
        if job.status not in ("FAILED", "TIMED_OUT"):
            raise InvalidRequest(f"Only a failed or timed-out job can be retried. This is {job.status}.")
        return job.retried(jobs.now())

    _, job = await jobs.change(job_id, key_name, retried)
    jobs.claims.look()
    return job


async def purge(jobs: Jobs, key_name: str, endpoint: str) -> int:
    """Remove the jobs that have not started, and count them."""
    removed = 0
    # Newest first: the oldest would free places that the rest then took.
    for job_id in reversed(await jobs.index.ids("status", key_name, endpoint, "IN_QUEUE")):
        changed = await change(jobs.store, job_id, lambda job: None if job.status == "IN_QUEUE" else job)
        if changed and changed[1] is None:
            removed += 1
            jobs.claims.drop(job_id)
    return removed
