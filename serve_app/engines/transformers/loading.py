"""Loading a model. Importing this module imports torch, which takes seconds."""

import ctypes
import gc
import logging
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from llguidance import LLTokenizer
from llguidance.hf import from_tokenizer
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    AutoModelForSpeechSeq2Seq,
    AutoTokenizer,
)
from transformers.utils.logging import disable_progress_bar

from serve_app.config.model import ModelSettings
from serve_app.core.engine import Capacity
from serve_app.engines.transformers.adapters import LoraWeights
from serve_app.engines.transformers.embedding import EmbeddingBatcher, read_stages
from serve_app.engines.transformers.forward import choose_forward
from serve_app.engines.transformers.generation import GenerationBatcher
from serve_app.engines.transformers.loop import Batcher
from serve_app.engines.transformers.speech import SpeechForward
from serve_app.engines.transformers.vision import ImageEncoder
from serve_app.media.vision import describe_vision
from serve_app.models.description import Config, ModelDescription, describe_model
from serve_app.models.hub import tokenizer_revision

logger = logging.getLogger("forebay")

_CLASSES = {
    "generate": AutoModelForCausalLM,
    "embed": AutoModel,
    "rerank": AutoModelForSequenceClassification,
    "transcribe": AutoModelForSpeechSeq2Seq,
}
_SLOTS = 16
_SPEECH_SLOTS = 4  # each keeps the keys and values of 30 s of sound, up to half a gigabyte
# Running streams wait for each step's prompt tokens, and a CPU gains little from more at once.
_PREFILL_TOKENS = 256
_EMBED_STEP_TOKENS = 4096


@dataclass(frozen=True)
class Vocabulary:
    """It is kept through a sleep, since it is small and takes longer to load than a small model."""

    size: int
    eos_ids: frozenset[int] = frozenset()
    grammar_tokenizer: LLTokenizer | None = None


@dataclass(frozen=True)
class LoadedModel:
    network: Any
    batch: Batcher
    capacity: Capacity
    context_tokens: int
    vocabulary: Vocabulary
    image_encoder: ImageEncoder | None = None

    def read_adapter(self, folder: Path) -> LoraWeights:
        return LoraWeights(self.network, folder)

    def input_mean(self, token_ids: list[int]) -> list[float]:
        rows = self.network.get_input_embeddings().weight.detach()
        return list(rows[token_ids].float().mean(0).tolist())

    def move_to(self, device: str) -> None:
        if self.image_encoder:
            self.image_encoder.clear()
        self.network.to(device)


def device_for(model: ModelSettings) -> str:
    if model.gpus and torch.cuda.is_available():
        return "cuda"
    if model.gpus:
        logger.warning("'%s' runs on the CPU: its GPU is logical, or this torch has no CUDA.", model.name)
    return "cpu"


def free_memory() -> None:
    """Both torch and the C library keep what is freed, until they are told to give it back."""
    gc.collect()
    torch.cuda.empty_cache()
    with suppress(AttributeError):  # only glibc has it
        ctypes.CDLL(None).malloc_trim(0)


def load(model: ModelSettings, device: str, vocabulary: Vocabulary | None = None) -> LoadedModel:
    disable_progress_bar()  # in a log, each redraw is a line
    # One core is left for the gateway and the event loop.
    torch.set_num_threads(model.transformers.threads or max(1, _cores() - 1))
    description = describe_model(model)
    if (context_tokens := description.context_tokens) > (positions := description.longest_context_tokens):
        raise ValueError(f"context_tokens ({context_tokens}) is above its {positions} positions. Lower it.")
    layout = describe_vision(model, description.folder).layout
    network = (
        _class_of(model, description.config, sees=layout is not None)
        .from_pretrained(
            model.model,
            revision=model.revision,
            trust_remote_code=model.trust_remote_code,
            dtype=getattr(torch, model.transformers.dtype),
            use_kernels=False,  # newer releases would fetch code from the hub, and run it
        )
        .to(device)
    )
    vocabulary = vocabulary or _vocabulary(model, description, len(network.get_input_embeddings().weight))
    if model.task == "transcribe":
        slots = model.slots or _SPEECH_SLOTS
        capacity = Capacity(slots, slots * context_tokens, model.prefill_tokens or _PREFILL_TOKENS)
        speech = GenerationBatcher(SpeechForward(network), capacity, frozenset([network.config.eos_token_id]))
        return LoadedModel(network, speech, capacity, context_tokens, vocabulary)
    slots = model.slots or _SLOTS
    if model.task == "rerank" and network.config.get_text_config().pad_token_id is None:
        slots = 1  # a decoder's head finds a text's end by its padding
    if model.task != "generate":
        capacity = Capacity(slots, slots * context_tokens, model.prefill_tokens or _EMBED_STEP_TOKENS)
        causal = any(name.endswith("ForCausalLM") for name in network.config.architectures or ())
        stages = read_stages(model, causal=causal) if model.task == "embed" else None
        batch = EmbeddingBatcher(network, stages, capacity)
        return LoadedModel(network, batch, capacity, context_tokens, vocabulary)

    kv_tokens = model.transformers.kv_tokens or 2 * context_tokens
    if kv_tokens < context_tokens:
        raise ValueError(
            f"transformers.kv_tokens ({kv_tokens}) cannot hold one {context_tokens}-token context. "
            "Raise it, or lower 'context_tokens'."
        )
    capacity = Capacity(slots, kv_tokens, model.prefill_tokens or _PREFILL_TOKENS)
    generation = GenerationBatcher(choose_forward(network, context_tokens), capacity, vocabulary.eos_ids)
    encoder = ImageEncoder(network, model, layout) if layout else None
    return LoadedModel(network, generation, capacity, context_tokens, vocabulary, encoder)


def _vocabulary(model: ModelSettings, description: ModelDescription, size: int) -> Vocabulary:
    if model.task != "generate":
        return Vocabulary(size)
    tokenizer = AutoTokenizer.from_pretrained(
        model.tokenizer or model.model,
        revision=tokenizer_revision(model),
        trust_remote_code=model.trust_remote_code,
        mistral_format=False,  # llguidance reads only Hugging Face's kind of tokenizer
    )
    eos_ids = [each for each in description.token_ids("eos", tokenizer.eos_token_id) if each < size]
    grammar_tokenizer = None
    if tokenizer.is_fast and eos_ids:
        grammar_tokenizer = from_tokenizer(tokenizer, max(size, len(tokenizer)), eos_ids)
    return Vocabulary(size, frozenset(eos_ids), grammar_tokenizer)


def _class_of(model: ModelSettings, config: Config, *, sees: bool) -> Any:
    """Many vision models have no class for text alone."""
    if model.task == "generate" and not sees and config.get("vision_config"):
        stored = AutoConfig.from_pretrained(
            model.model, revision=model.revision, trust_remote_code=model.trust_remote_code
        )
        sees = (
            type(stored) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
            and type(stored) not in MODEL_FOR_CAUSAL_LM_MAPPING
        )
    return AutoModelForImageTextToText if sees else _CLASSES[model.task]


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
