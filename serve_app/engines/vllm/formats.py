"""What vLLM must be told of a model so that it takes images as the gateway lays them out."""

from contextlib import suppress
from typing import Any

from serve_app.config.model import ModelSettings
from serve_app.core.errors import StartFailed
from serve_app.media.layouts import Pixtral
from serve_app.media.vision import describe_vision
from serve_app.models.files import read_json
from serve_app.models.hub import model_file, small_files


def with_image_defaults(arguments: dict[str, Any], model: ModelSettings) -> dict[str, Any]:
    """Blocks while it downloads."""
    # vLLM would keep memory free for the longest video, which no client can send.
    limits = {"video": 0, "audio": int(model.task == "transcribe")} | arguments.get("limit_mm_per_prompt", {})
    # Mistral ships a model in two formats. vLLM prefers the one whose images need Mistral's own tokenizer.
    formats = ("config_format", "load_format") if _is_pixtral(model) else ()
    chosen = {name: "hf" for name in formats if arguments.get(name, "auto") == "auto"}
    return arguments | chosen | {"limit_mm_per_prompt": limits}


def _is_pixtral(model: ModelSettings) -> bool:
    with suppress(StartFailed):  # vLLM will say what is wrong
        path = model_file(model, "config.json", download=False) or model_file(model, "config.json")
        if path and "vision_config" in read_json(path):
            folder = small_files(model, model.model, model.revision)
            return isinstance(describe_vision(model, folder).layout, Pixtral)
    return False
