"""`forebay runpod-worker`: serve RunPod's own job queue, with the engine in this process and no Ray."""

import os
from pathlib import Path
from typing import Annotated

import typer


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

    from serve_app.cli.runpod_loop import serve_platform
    from serve_app.cli.runpod_settings import worker_settings

    serve_platform(worker_settings(os.environ, config))
