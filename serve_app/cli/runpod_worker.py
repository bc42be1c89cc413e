"""`forebay runpod-worker`: serve RunPod's own job queue, with the engine in this process and no Ray."""

from pathlib import Path
from typing import Annotated

import typer


def runpod_worker(
    config: Annotated[
        Path | None, typer.Argument(help="Take the model from this config, in place of MODEL_NAME.")
    ] = None,
) -> None:
    """Take jobs from RunPod's platform. The environment names the model, as in RunPod's vLLM worker."""
    import os

    from serve_app.cli.runpod_settings import worker_settings
    from serve_app.core.errors import ForebayError

    try:
        worker = worker_settings(os.environ, config)
        # Their libraries read these on import. At its default level the SDK logs every output.
        os.environ.setdefault("RUNPOD_LOG_LEVEL", "INFO")
        if worker.cache_folder:
            os.environ["HF_HUB_CACHE"] = worker.cache_folder

        from serve_app.cli.runpod_loop import serve_platform

        serve_platform(worker)
    except ForebayError as error:
        typer.echo(f"forebay runpod-worker: {error}", err=True)
        raise typer.Exit(1) from None
