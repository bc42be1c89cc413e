"""Fetches a model's weights before Ray starts, where the progress bars can be seen."""

from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants, errors, hf_hub_download, snapshot_download

from serve_app.config.model import ModelSettings
from serve_app.engines.hub import explaining_failure


def download(model: ModelSettings) -> None:
    if Path(model.model).is_dir():
        return
    with explaining_failure(model):
        hf_hub_download(model.model, "config.json", revision=model.revision)
        if constants.HF_HUB_OFFLINE:
            return
        # Without the hub, the cache may still hold all that the engine needs. It will say if not.
        with suppress(errors.LocalEntryNotFoundError):
            snapshot_download(
                model.model,
                revision=model.revision,
                allow_patterns=["*.json", "*.safetensors"],
                ignore_patterns=["*/*", "consolidated*"],
            )
