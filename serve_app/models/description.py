"""What a model's configs say of it, read as vLLM reads them."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from serve_app.config.model import ModelSettings
from serve_app.core.errors import StartFailed
from serve_app.models.files import read_config, read_json
from serve_app.models.hub import small_files

Config = Mapping[str, Any]

_POSITION_KEYS = ["max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "seq_len"]
_POSITION_KEYS += ["max_target_positions", "max_sequence_length", "max_seq_length"]
# A nested config leaves out whatever equals its class's default.
_CLASS_POSITIONS = {"gemma3_text": 131072, "mistral": 131072, "qwen2": 32768, "gemma": 8192, "gemma2": 8192}
_UNSTATED_POSITIONS = 2048
# With these, the positions in the config are the stretched ones already.
_PRESCALED = ("su", "longrope", "llama3", "yarn", "deepseek_yarn", "deepseek_llama_scaling")
_POSITIONS_FROM_TWO = ("roberta", "xlm-roberta", "camembert", "mpnet")


@dataclass(frozen=True, kw_only=True)
class ModelDescription:
    folder: Path  # holds the small files, and maybe no weights
    config: Config  # of the text model, with the overrides
    generation: Config
    sentence: Config  # what sentence-transformers saved with it, if anything
    context_tokens: int  # as served
    longest_context_tokens: int

    @property
    def default_prompt(self) -> str:
        """What sentence-transformers puts before every text, unless another prompt is named."""
        return (self.sentence.get("prompts") or {}).get(self.sentence.get("default_prompt_name")) or ""

    def token_ids(self, kind: str, tokenizers_own: int | None) -> list[int]:
        """The `eos` or `bos` ids."""
        listed = self.generation.get(f"{kind}_token_id", self.config.get(f"{kind}_token_id"))
        found = [tokenizers_own, *(listed if isinstance(listed, list) else [listed])]
        return [token_id for token_id in dict.fromkeys(found) if isinstance(token_id, int) and token_id >= 0]


def describe_model(model: ModelSettings) -> ModelDescription:
    """Blocks while it downloads. Raises `StartFailed`."""
    folder = small_files(model, model.model, model.revision)
    stored = read_config(folder)
    if not stored and not model.context_tokens:
        raise StartFailed(f"'{model.model}' has no config.json to give its context. Set 'context_tokens'.")
    config = overridden(stored, model)
    usual, longest = context_lengths(config)
    sentence = read_json(folder / "sentence_bert_config.json")
    if trained := sentence.get("max_seq_length"):
        usual = min(trained, longest or trained)
    elif model.task != "generate" and (sentence or config.get("position_embedding_type") == "absolute"):
        usual = min(usual, read_json(folder / "tokenizer_config.json").get("model_max_length") or usual)
    if model.vllm_arguments.get("disable_sliding_window"):
        usual = min(usual, (config.get("use_sliding_window", True) and config.get("sliding_window")) or usual)
    context_tokens = model.context_tokens or usual
    return ModelDescription(
        folder=folder,
        config={**config, **_text_config(config)},
        generation=read_json(folder / "generation_config.json"),
        sentence=sentence | read_json(folder / "config_sentence_transformers.json"),
        context_tokens=context_tokens,
        longest_context_tokens=longest or context_tokens,
    )


def is_speech_model(config: Config) -> bool:
    return config.get("model_type") == "whisper"


def overridden(config: Config, model: ModelSettings) -> dict[str, Any]:
    """With `vllm.hf_overrides`, which merge into a nested config and replace any other value."""
    given = model.vllm_arguments.get("hf_overrides")
    given = dict(given) if isinstance(given, dict) else {}
    if isinstance(config.get("text_config"), dict) and isinstance(given.get("text_config"), dict):
        given["text_config"] = _merged(config["text_config"], given["text_config"], deep=True)
    return _merged(config, given, deep=False)


def context_lengths(config: Config) -> tuple[int, int | None]:
    """The context when none is set, and the longest that may be set, or None for any."""
    text = _text_config(config)
    family = str(text.get("model_type"))
    sizes = [size for key in _POSITION_KEYS if isinstance(size := text.get(key), int) and size > 0]
    stated = text.get("model_max_length") or min(sizes, default=_CLASS_POSITIONS.get(family))
    rope = text.get("rope_scaling") or text.get("rope_parameters") or {}
    factor, short = 1, None
    for layer in [each for each in rope.values() if isinstance(each, dict)] or [rope]:
        kind = layer.get("rope_type", layer.get("type"))
        if kind in ("su", "longrope"):  # the long context costs quality on short texts
            short = text.get("original_max_position_embeddings")
        elif kind not in _PRESCALED and "gemma3" not in family:
            factor = layer.get("factor") or factor
    longest = int((stated or _UNSTATED_POSITIONS) * factor) - 2 * (family in _POSITIONS_FROM_TWO)
    return short or longest, longest if stated else None


def _text_config(config: Config) -> Config:
    return config.get("text_config") or config.get("llm_config") or config


def _merged(config: Config, given: Config, *, deep: bool) -> dict[str, Any]:
    merged = dict(config)
    for key, value in given.items():
        if key in ("rope_scaling", "rope_parameters"):  # two names of one value
            key = "rope_scaling" if merged.get("rope_scaling") else "rope_parameters"
        nested = deep and isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = _merged(merged[key], value, deep=True) if nested else value
    return merged
