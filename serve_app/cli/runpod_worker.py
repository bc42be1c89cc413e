"""`forebay runpod-worker`: serve RunPod's own job queue, with the engine in this process and no Ray."""

import asyncio
import logging
import multiprocessing
import os
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from serve_app.core.errors import StartFailed

if TYPE_CHECKING:
    from serve_app.cli.runpod_settings import WorkerSettings
    from serve_app.gateway.frontend.service import Service

_CHECKS_BEFORE_EXIT = 3


def runpod_worker(
    config: Annotated[
        Path | None, typer.Argument(help="Take the model from this config, in place of MODEL_NAME.")
    ] = None,
) -> None:
    """Take jobs from RunPod's platform. The environment names the model, as in RunPod's vLLM worker."""
    # The libraries read these when imported. At its default level the SDK logs every output.
    os.environ.setdefault("RUNPOD_LOG_LEVEL", "INFO")
    if cache_folder := os.environ.get("MODEL_BASE_PATH", "").strip():
        os.environ["HF_HUB_CACHE"] = cache_folder
    elif volume := os.environ.get("BASE_PATH", "").strip():
        # Where RunPod's image keeps its models, so that a volume which it filled is used again.
        os.environ.setdefault("HUGGINGFACE_HUB_CACHE", f"{volume}/huggingface-cache/hub")

    from serve_app.cli.runpod_settings import worker_settings

    _serve_platform(worker_settings(os.environ, config))


def _serve_platform(worker: "WorkerSettings") -> None:
    """Load the model, then take jobs until SIGTERM or SIGINT.

    RunPod's loop takes the main thread, and the model runs on an event loop beside it.
    """
    if find_spec("runpod") is None:
        raise StartFailed("RunPod's SDK is not installed. In Forebay's folder, run: pip install '.[runpod]'.")
    if not os.environ.get("RUNPOD_WEBHOOK_GET_JOB"):
        raise StartFailed(
            "RUNPOD_WEBHOOK_GET_JOB is not set, so this is not a RunPod worker. "
            "To serve the same jobs anywhere else, use 'forebay up'."
        )
    import runpod
    from anyio.from_thread import start_blocking_portal

    from serve_app.engines import create_engine

    # These import the hub's client, which reads its variables once.
    from serve_app.gateway.api.runpod.handler import create_handler
    from serve_app.local import local_service
    from serve_app.sizing.fit import check_fit

    # The platform does the scaling, so our autoscaler's decisions would only mislead.
    logging.getLogger("forebay").setLevel(logging.WARNING)
    for note in worker.notes:
        print(note, file=sys.stderr)
    print(f"Loading {worker.settings.models[0].model}.", flush=True)
    for model in worker.settings.models:
        check_fit(model, download=True)
    serving = local_service(worker.settings, worker.live, create_engine)
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(serving) as service:
        watching = portal.start_task_soon(_exit_when_broken, service)
        try:
            runpod.serverless.start(
                {
                    "handler": create_handler(
                        service, portal.call(asyncio.get_running_loop), worker.batch_size
                    ),
                    "concurrency_modifier": lambda current: worker.max_concurrency,
                    "return_aggregate_stream": True,
                }
            )
        finally:
            watching.cancel()


async def lasting_problem(service: "Service", every_s: float = 1.0) -> str:
    """Return the name of a model once it has stayed unable to serve."""
    failed_checks = 0
    while True:
        await asyncio.sleep(every_s)
        broken = [model.name for model in service.backend.status().models if model.problem]
        failed_checks = failed_checks + 1 if broken else 0
        if failed_checks == _CHECKS_BEFORE_EXIT:
            return broken[0]


async def _exit_when_broken(service: "Service") -> None:
    name = await lasting_problem(service)
    print(f"forebay runpod-worker: The engine of '{name}' died or hung.", file=sys.stderr, flush=True)
    # The SDK's own shutdown waits for jobs that can no longer end, while its heartbeat process
    # keeps telling the platform that they are under way.
    for child in multiprocessing.active_children():
        child.kill()
    os._exit(1)
