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
    refusal: str = "takes only text"  # with no layout; it follows the model's name
    max_images: int | None = None


def describe_vision(model: ModelSettings, folder: Path | None) -> Vision:
    """`folder` holds the model's configs. Raises `StartFailed` for an `image_processor` that cannot work."""
    if not model.spec.images:
        return Vision(refusal=f"takes only text on the {model.engine} engine")
    most = max_images(model)
    if most == 0:
        return Vision(refusal="is served for text only, by its settings")
    kind, stored = _kind_of(model, folder)
    if isinstance(kind, str):
        if model.image_processor:
            raise StartFailed(f"'{model.name}' {kind}. Remove its 'image_processor'.")
        return Vision(refusal=kind)
    if unknown := set(model.image_processor) - set(kind.tunable):
        raise StartFailed(
            f"The image_processor of '{model.name}' has no setting '{min(unknown)}'. "
            f"Choose from: {', '.join(kind.tunable) or 'none'}."
        )
    try:
        layout = kind.model_validate(_as_fields(stored, kind) | _as_fields(_given(model), kind))
    except ValidationError as error:
        problem = error.errors()[0]
        reason = f"{'.'.join(map(str, problem['loc'])) or 'its sizes'}: {problem['msg']}"
        if model.image_processor:
            raise StartFailed(f"The image_processor of '{model.name}' cannot work ({reason}).") from None
        return Vision(refusal=f"takes only text here, because of its image processor's settings ({reason})")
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


def _kind_of(model: ModelSettings, folder: Path | None) -> tuple[type[Layout] | str, dict[str, Any]]:
    """The layout with its stored settings, or the reason why there is none."""
    if folder is None or model.task != "generate":
        return layouts.Simulated if folder is None and model.simulated.takes_images else Vision.refusal, {}
    kind, stored = _stored(folder)
    own_format = [key for key in _FORMAT_KEYS if model.vllm_arguments.get(key) == "mistral"]
    if own_format and not isinstance(kind, str):
        return f"takes only text in Mistral's own format. For images, remove vllm.{', '.join(own_format)}", {}
    return kind, stored


def _stored(folder: Path) -> tuple[type[Layout] | str, dict[str, Any]]:
    config = read_config(folder)
    if not (config.get("vision_config") or config.get("vision_encoder")):
        return Vision.refusal, {}
    processor, tokens = (read_json(folder / f"{name}_config.json") for name in ("processor", "tokenizer"))
    images = processor.get("image_processor") or read_json(folder / "preprocessor_config.json")
    if not images:
        return "takes only text here, because it has no preprocessor_config.json or processor_config.json", {}
    name = next(
        (each["processor_class"] for each in (processor, images, tokens) if each.get("processor_class")), ""
    )
    if (kind := _BY_PROCESSOR.get(name)) is None:
        return (
            f"takes only text here. Images work with {_FAMILIES}, and not yet with {name or 'its family'}",
            {},
        )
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
