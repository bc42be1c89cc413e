"""The planner's rules, applied to a configured model before anything is loaded."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields, replace
from typing import Any

from pydantic import ValidationError

from serve_app.config.gpus import GPU_TYPES, GpuType
from serve_app.config.model import ModelSettings
from serve_app.core.errors import ConfigError, StartFailed
from serve_app.media.vision import describe_vision, max_images
from serve_app.models.description import overridden
from serve_app.models.files import read_json
from serve_app.models.hub import model_file
from serve_app.sizing.families import BeyondFormula
from serve_app.sizing.memory import Setup, VllmArguments
from serve_app.sizing.precision import check_gpu_formats
from serve_app.sizing.rules import fit

# These change what is loaded, or where it is kept.
_BEYOND_FORMULA = ["offload_group_size", "num_gpu_blocks_override", "decode_context_parallel_size"]
_BEYOND_FORMULA += ["disable_sliding_window", "hf_config_path", "kv_cache_dtype_skip_layers"]
_BEYOND_FORMULA += ["prefill_context_parallel_size", "fully_sharded_loras", "lora_target_modules"]
_PROCESSOR_FILES = (
    "config.json",
    "processor_config.json",
    "preprocessor_config.json",
    "tokenizer_config.json",
)
# Where weights say how they are quantised, if not in config.json.
_QUANTISATION_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}


class NoModelConfig(ConfigError):
    """The model's `config.json` is out of reach."""


def check_fit(model: ModelSettings, *, download: bool, gpu: str | None = None) -> list[str]:
    """Raise `ConfigError` for what cannot work on the GPU type, and name the checks that were skipped.

    `gpu` is the type at hand, for a model that names none. `download` is for a start: it reads the hub,
    which blocks, and refuses only what is sure to fail, since vLLM is about to measure the rest.
    """
    if not (model.spec.takes_vllm_arguments and model.gpus):
        return []
    check = f"whether {model.name} fits its GPU"
    name = (gpu or model.gpu_type or "").upper()
    if name not in GPU_TYPES:
        return [f"{check}: " + (f"the planner does not know the {name}" if name else "it names no 'gpu'")]
    try:
        # A name covers several memory sizes, and only what fits none of them is sure to fail.
        setup = setup_of(model, replace(GPU_TYPES[name], memory_gib=GPU_TYPES[name].largest_gib))
        check_gpu_formats(setup.gpu, setup.dtype, setup.kv_cache_dtype)
        check_formula(model)
        config = overridden(read_model_config(model.model, model.revision, download=download), model)
        # Several arguments keep a vision encoder from being loaded, so a start does not count it.
        image_tokens = 0 if download else largest_image_tokens(model, config, download=False)
        fit(config, replace(setup, allow_working_memory=not download, image_tokens=image_tokens))
    except (NoModelConfig, BeyondFormula) as reason:
        return [f"{check}: {reason}"]
    return []


def check_formula(model: ModelSettings) -> None:
    """Raise `BeyondFormula` for a setting that the planner cannot follow."""
    if unknown := [key for key in _BEYOND_FORMULA if model.vllm.get(key)]:
        raise BeyondFormula(f"'vllm.{unknown[0]}' is beyond the formula")
    if os.environ.get("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "0").lower() in ("1", "true"):
        raise BeyondFormula("VLLM_ALLOW_LONG_MAX_MODEL_LEN is beyond the formula")


def setup_of(model: ModelSettings, gpu: GpuType) -> Setup:
    # vLLM's defaults are larger on an H100 or better.
    slots, prefill_tokens = (1024, 8192) if gpu.capability >= 9 else (Setup.slots, Setup.prefill_tokens)
    names = [each.name for each in fields(VllmArguments)]
    given = {name: model.vllm[name] for name in names if model.vllm.get(name) is not None}
    try:
        return Setup(
            gpu=gpu,
            gpus=model.gpus,
            context_tokens=model.context_tokens,
            slots=model.slots or slots,
            prefill_tokens=model.prefill_tokens or prefill_tokens,
            adapter_slots=model.lora * model.max_loras,
            adapter_rank=model.reserved_rank,
            **given,
        )
    except ValidationError as error:
        first = error.errors()[0]
        raise ConfigError(f"'vllm.{first['loc'][0]}' is {first['input']!r}. {first['msg']}.") from None


def read_model_config(model: str, revision: str | None, *, download: bool) -> dict[str, Any]:
    """From a folder, the hub's cache, or the hub itself if `download`."""
    settings = ModelSettings(model=model, revision=revision)
    try:
        path = model_file(settings, "config.json", download=download)
    except StartFailed as error:
        raise NoModelConfig(f"its config.json is not at hand. {str(error).removesuffix('.')}") from None
    if path is None:
        reason = "it has none or the hub is out of reach" if download else "it has not been downloaded"
        raise NoModelConfig(f"the config.json of {model} is not at hand, as {reason}")
    config = read_json(path)
    for name, method in _QUANTISATION_FILES.items():
        if config.get("quantization_config"):
            break
        with suppress(StartFailed):
            if path := model_file(settings, name, download=download):
                stored = read_json(path)
                config["quantization_config"] = {"quant_method": method, **stored.get("quantization", stored)}
    return config


def largest_image_tokens(model: ModelSettings, config: Mapping[str, Any], *, download: bool) -> int | None:
    """0 if the model's settings turn images off, and None if its processor's settings do not tell."""
    if max_images(model) == 0:
        return 0
    if not config.get("vision_config"):
        return None
    try:
        path, *_ = [model_file(model, name, download=download) for name in _PROCESSOR_FILES]
    except StartFailed:
        return None
    try:
        layout = describe_vision(model, path.parent).layout if path else None
    except StartFailed as error:
        if download or (path and any(path.parent.glob("*processor_config.json"))):
            raise ConfigError(str(error)) from None
        return None
    return layout.most_features() if layout else None
