"""How many bytes a number takes, and which number formats a GPU type cannot run."""

from collections.abc import Mapping
from typing import Any

from serve_app.config.gpus import GpuType
from serve_app.core.errors import ConfigError
from serve_app.sizing.families import BeyondFormula

_DTYPES = {"auto": 2, "half": 2, "float16": 2, "bfloat16": 2, "float": 4, "float32": 4}
_KV_DTYPES = {"float16": 2, "bfloat16": 2, "fp8": 1, "fp8_e4m3": 1, "fp8_e5m2": 1}
_REFUSE_FLOAT16 = ("gemma2", "gemma3", "gemma3_text", "glm4")
_PACKED = ("awq", "auto_awq", "awq_marlin", "gptq", "auto_gptq", "gptq_marlin")
_EIGHT_BIT = ("fp8", "fp8_per_tensor", "fp8_per_block", "fp8_per_channel", "int8_per_channel_weight_only")


def check_gpu_formats(gpu: GpuType, dtype: str, kv_cache_dtype: str) -> None:
    """The rules that need nothing from the model."""
    if gpu.has_bfloat16:
        return
    if dtype == "bfloat16":
        raise ConfigError(f"A {gpu.name} has no bfloat16. Set 'vllm.dtype: float16', or use an L4 or newer.")
    if kv_cache_dtype.startswith("fp8") or kv_cache_dtype == "bfloat16":
        raise ConfigError(
            f"A {gpu.name} cannot keep its KV cache in {kv_cache_dtype}. Remove 'vllm.kv_cache_dtype' "
            "and free memory with 4-bit weights (AWQ or GPTQ), or use an L4 or newer."
        )


def check_model_formats(
    config: Mapping[str, Any], gpu: GpuType, dtype: str, quantization: str | None
) -> None:
    family = config.get("model_type")
    if family in _REFUSE_FLOAT16 and dtype in ("half", "float16"):
        other = "bfloat16" if gpu.has_bfloat16 else "float32"
        raise ConfigError(f"vLLM refuses float16 for {family}, which overflows. Set 'vllm.dtype: {other}'.")
    stored = _stored_quantization(config)
    if quantization in _PACKED and not stored:
        raise ConfigError(
            f"'vllm.quantization: {quantization}' needs weights that were saved in that form, and these "
            "were not. Name a quantised copy of the model, or use 'fp8', which is applied while loading."
        )
    if "mxfp4" in (quantization, stored.get("quant_method")) and not gpu.has_bfloat16:
        raise ConfigError(f"A {gpu.name} cannot run MXFP4 weights. Use AWQ or GPTQ, or an L4 or newer.")


def best_dtype(config: Mapping[str, Any], gpu: GpuType) -> str:
    if gpu.has_bfloat16:
        return "auto"
    return "float32" if config.get("model_type") in _REFUSE_FLOAT16 else "float16"


def value_bytes(config: Mapping[str, Any], gpu: GpuType, dtype: str) -> int:
    """The size of an unquantised weight. With `auto`, vLLM halves float32 where it can."""
    if dtype not in _DTYPES:
        raise ConfigError(f"'vllm.dtype: {dtype}' is unknown. Choose from: {', '.join(_DTYPES)}.")
    return _DTYPES[best_dtype(config, gpu) if dtype == "auto" else dtype]


def kv_value_bytes(config: Mapping[str, Any], kv_cache_dtype: str, unquantised_bytes: int) -> int:
    if kv_cache_dtype == "auto":
        stored = _stored_quantization(config)
        return 1 if stored.get("kv_cache_scheme") or stored.get("kv_cache_quant_algo") else unquantised_bytes
    if kv_cache_dtype not in _KV_DTYPES:
        raise BeyondFormula(f"a KV cache in '{kv_cache_dtype}' is beyond the formula")
    return _KV_DTYPES[kv_cache_dtype]


def quantised_bits(config: Mapping[str, Any], quantization: str | None) -> float | None:
    """The bits of one weight in the layers, with its share of the scales. None if not quantised."""
    stored = _stored_quantization(config)
    method = stored.get("quant_method", quantization)
    if method is None:
        return None
    if method in _EIGHT_BIT:
        return 8
    if method == "mxfp4":
        return 4 + 8 / 32
    try:
        if method == "modelopt":
            return {"FP8": 8, "NVFP4": 4 + 8 / 16}[stored["quant_algo"]]
        if method in _PACKED:
            group_size = stored.get("group_size") or stored.get("q_group_size")
            return _with_scales(stored.get("bits") or stored["w_bit"], group_size)
        if method == "compressed-tensors":
            (weights,) = (group["weights"] for group in stored["config_groups"].values())
            if weights.get("type") == "float" and weights.get("group_size"):
                return float(weights["num_bits"] + 8 / weights["group_size"])
            return _with_scales(weights["num_bits"], weights.get("group_size"))
    except (AttributeError, KeyError, TypeError, ValueError):
        raise BeyondFormula(f"this form of '{method}' quantisation is beyond the formula") from None
    raise BeyondFormula(f"'{method}' quantisation is beyond the formula")


def quantises_only_experts(config: Mapping[str, Any]) -> bool:
    stored = _stored_quantization(config)
    spared = str(stored.get("modules_to_not_convert") or stored.get("ignore") or "")
    return stored.get("quant_method") == "mxfp4" or "*.self_attn'" in spared or "*self_attn.*" in spared


def _with_scales(bits: int, group_size: int | None) -> float:
    # Each group has a 16-bit scale and a zero point. A size of -1 is one group a row.
    return float(bits) + ((16 + bits) / group_size if group_size and group_size > 0 else 0)


def _stored_quantization(config: Mapping[str, Any]) -> Mapping[str, Any]:
    stored = config.get("quantization_config")
    if not stored and isinstance(text := config.get("text_config"), dict):
        stored = text.get("quantization_config")
    return stored if isinstance(stored, dict) else {}
