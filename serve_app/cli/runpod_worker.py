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
    elif volume := os.environ.get("BASE_PATH", "").strip():
        # Where RunPod's image keeps its models, so that a volume which it filled is used again.
        os.environ.setdefault("HUGGINGFACE_HUB_CACHE", f"{volume}/huggingface-cache/hub")

    from serve_app.cli.runpod_settings import worker_settings

    settings = worker_settings(os.environ, config)  # it may set variables of the hub's client

    from serve_app.cli.runpod_loop import serve_platform

    serve_platform(settings)
