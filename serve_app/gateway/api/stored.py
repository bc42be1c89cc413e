"""Opens the store, and names the work that each kind of stored item stands for."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from serve_app.gateway.api.openai import chat, completions, embeddings
from serve_app.gateway.api.openai.batches.feed import Answer
from serve_app.gateway.api.openai.batches.work import BatchHandler
from serve_app.gateway.api.openai.responses import answer as responses
from serve_app.gateway.api.openai.responses.background import run_response
from serve_app.gateway.api.runpod.steps import run_job
from serve_app.gateway.frontend.service import Service
from serve_app.gateway.jobs.attempt import Handler
from serve_app.gateway.jobs.deployment import Site
from serve_app.gateway.jobs.job import Kind
from serve_app.gateway.jobs.retention import Timing
from serve_app.gateway.jobs.stored import Stored, open_store


def handlers(service: Service, stored: Stored) -> dict[Kind, Handler]:
    answers: dict[str, Answer] = {
        "/v1/chat/completions": chat.CHAT.run_body,
        "/v1/completions": completions.COMPLETIONS.run_body,
        "/v1/embeddings": embeddings.run_body,
        "/v1/responses": partial(responses.run_body, stored),
    }
    return {
        "batch": BatchHandler(service, stored, answers),
        "job": partial(run_job, service),
        "response": partial(run_response, service),
    }


@asynccontextmanager
async def open_stored(
    service: Service, timing: Timing | None = None, site: Site | None = None
) -> AsyncIterator[Stored]:
    """Open the store that the settings name, or raise `StartFailed`, and run its work."""
    store, stored = await open_store(service.settings.jobs), Stored()
    try:
        async with stored.running(store, service, handlers(service, stored), timing, site):
            yield stored
    finally:
        await store.close()
