"""vLLM turns to the weights only after its config, tokenizer and CUDA have started. They can come sooner."""

import threading
from contextlib import suppress

import psutil

from serve_app.config.model import ModelSettings
from serve_app.core.errors import StartFailed
from serve_app.models.hub import download_weights, small_files

_OTHER_FILES = {"load_format", "download_dir", "model_weights", "ignore_patterns", "hf_token"}
_MOST_OF_MEMORY = 0.5
_CHUNK_BYTES = 2**22


def read_ahead(model: ModelSettings) -> None:
    """Returns at once. The hub's client locks each file, so vLLM waits for one that is on its way."""
    if not _OTHER_FILES & model.vllm.keys():
        threading.Thread(target=_read, args=(model,), name="forebay-read-ahead", daemon=True).start()


def download(model: ModelSettings) -> None:
    """Blocks. It leaves alone a model whose settings have vLLM look for other files."""
    if not _OTHER_FILES & model.vllm.keys():
        download_weights(model)


def _read(model: ModelSettings) -> None:
    with suppress(StartFailed, OSError):  # vLLM will meet it too, and report it
        download_weights(model)
        paths = sorted(small_files(model, model.model, model.revision).glob("model*.safetensors"))
        if sum(path.stat().st_size for path in paths) < _MOST_OF_MEMORY * psutil.virtual_memory().available:
            for path in paths:
                with path.open("rb", buffering=0) as file:
                    while file.read(_CHUNK_BYTES):  # into the page cache
                        pass
