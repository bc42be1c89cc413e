"""Whether a model takes images, and how, as its configs and its settings say."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from serve_app.config.model import ModelSettings
from serve_app.core.errors import StartFailed
from serve_app.media import layouts
from serve_app.media.layouts import Layout
from serve_app.models.files import read_config, read_json

_BY_PROCESSOR: dict[str, type[Layout]] = {
    "Qwen2VLProcessor": layouts.Qwen,
    "Qwen2_5_VLProcessor": layouts.Qwen,
    "Qwen3VLProcessor": layouts.Qwen,
    "Gemma3Processor": layouts.Gemma3,
    "Gemma3nProcessor": layouts.Gemma3n,
    "Gemma4Processor": layouts.Gemma4,
    "PixtralProcessor": layouts.Pixtral,
    "Idefics3Processor": layouts.Idefics3,
    "SmolVLMProcessor": layouts.Idefics3,
    "LlavaProcessor": layouts.Llava,
}
_FAMILIES = "Qwen-VL, Gemma, Mistral, SmolVLM, Idefics 3 and LLaVA 1.5"
_FORMAT_KEYS = ("tokenizer_mode", "config_format", "load_format")
_GEMMA_TOKENS = ("image_token", "boi_token", "eoi_token")


@dataclass(frozen=True)
class Vision:
    layout: Layout | None = None
    refusal: str = "takes only text"  # why there is no layout, to follow the model's name in a sentence
    max_images: int | None = None


class _TextOnly(Exception):
    """Its message is the `refusal`."""


def describe_vision(model: ModelSettings, folder: Path | None) -> Vision:
    """`folder` holds the model's configs. Raises `StartFailed` for an `image_processor` that cannot work."""
    if not model.spec.images:
        return Vision(refusal=f"takes only text on the {model.engine} engine")
    most = max_images(model)
    if most == 0:
        return Vision(refusal="is served for text only, by its settings")
    try:
        kind, stored = _kind_of(model, folder)
    except _TextOnly as reason:
        if model.image_processor:
            raise StartFailed(f"'{model.name}' {reason}. Remove its 'image_processor'.") from None
        return Vision(refusal=str(reason))
    if unknown := set(model.image_processor) - set(kind.tunable):
        raise StartFailed(
            f"The image_processor of '{model.name}' has no setting '{min(unknown)}'. "
            f"Choose from: {', '.join(kind.tunable) or 'none'}."
        )
    try:
        layout = kind.model_validate(_as_fields(stored, kind) | _as_fields(_given(model), kind))
    except ValidationError as error:
        problem = error.errors()[0]
        why = f"{'.'.join(map(str, problem['loc'])) or 'its sizes'}: {problem['msg']}"
        if model.image_processor:
            raise StartFailed(f"The image_processor of '{model.name}' cannot work ({why}).") from None
        return Vision(refusal=f"takes only text here, because of its image processor's settings ({why})")
    return Vision(layout, max_images=most)


def max_images(model: ModelSettings) -> int | None:
    """The model's own limit, also where its `vllm` block sets it."""
    block = model.vllm_arguments
    if block.get("language_model_only"):
        return 0
    limits = block.get("limit_mm_per_prompt")
    limit = limits.get("image") if isinstance(limits, dict) else None
    counts = (model.max_images, limit.get("count") if isinstance(limit, dict) else limit)
    return min((count for count in counts if isinstance(count, int)), default=None)


def _kind_of(model: ModelSettings, folder: Path | None) -> tuple[type[Layout], dict[str, Any]]:
    """The layout with its stored settings. Raises `_TextOnly`."""
    if folder is None and model.simulated.takes_images:
        return layouts.Simulated, {}
    config = read_config(folder) if folder and model.task == "generate" else {}
    if folder is None or not (config.get("vision_config") or config.get("vision_encoder")):
        raise _TextOnly(Vision.refusal)
    processor, tokens = (read_json(folder / f"{name}_config.json") for name in ("processor", "tokenizer"))
    if not (images := processor.get("image_processor") or read_json(folder / "preprocessor_config.json")):
        raise _TextOnly(
            "takes only text here, because it has no preprocessor_config.json or processor_config.json"
        )
    name = processor.get("processor_class") or images.get("processor_class") or tokens.get("processor_class")
    if (kind := _BY_PROCESSOR.get(str(name))) is None:
        raise _TextOnly(
            f"takes only text here. Images work with {_FAMILIES}, and not yet with {name or 'its family'}"
        )
    if own := [key for key in _FORMAT_KEYS if model.vllm_arguments.get(key) == "mistral"]:
        raise _TextOnly(f"takes only text in Mistral's own format. For images, remove vllm.{', '.join(own)}")
    if issubclass(kind, layouts.Gemma3):  # its processor overrides these, unless a call sets them
        images = {key: value for key, value in images.items() if "pan_and_scan" not in key}
    if issubclass(kind, layouts.Gemma3 | layouts.Gemma4):
        images = images | {key: tokens[key] for key in _GEMMA_TOKENS if isinstance(tokens.get(key), str)}
    return kind, images | processor


def _given(model: ModelSettings) -> dict[str, Any]:
    theirs = model.vllm_arguments.get("mm_processor_kwargs")
    theirs = theirs if isinstance(theirs, dict) else {}
    return theirs | (theirs.get("images_kwargs") or {}) | model.image_processor


def _as_fields(settings: Mapping[str, Any], kind: type[Layout]) -> dict[str, Any]:
    fields = {key: value for key, value in settings.items() if value is not None}
    if issubclass(kind, layouts.Qwen) and isinstance(size := fields.get("size"), dict):
        names = {"shortest_edge": "min_pixels", "longest_edge": "max_pixels"}
        return {names.get(key) or str(key): value for key, value in size.items() if value} | fields
    return fields
