"""A model as the front of the gateway sees it."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from serve_app.config.model import ModelSettings, SamplingDefaults
from serve_app.core.errors import StartFailed
from serve_app.gateway.frontend.input_template import InputTemplate
from serve_app.gateway.frontend.reranking import Reranker
from serve_app.gateway.text.constraints.compiler import Constraints
from serve_app.gateway.text.family import Family, load_family
from serve_app.gateway.text.model import ModelText, load_model_text
from serve_app.gateway.text.whisper import Whisper
from serve_app.media.vision import Vision, describe_vision
from serve_app.models.files import read_json


@dataclass(frozen=True, kw_only=True)
class ServedModel:
    settings: ModelSettings
    text: ModelText
    context_tokens: int
    family: Family
    vision: Vision
    marks: dict[int, str]  # the special tokens that its reply parser must see, and clients must not
    constraints: Constraints
    sampling_defaults: dict[str, Any]
    reranker: Reranker | None
    whisper: Whisper | None = None
    embed_template: InputTemplate | None  # for an embedder that reads even a plain text as a chat


def load_served_model(settings: ModelSettings) -> ServedModel:
    """Blocks while it downloads the tokenizer. Raises `StartFailed`."""
    text = load_model_text(settings)
    family = load_family(settings, text.templates, text.named_tokens, text.response_template)
    if family.warning:
        logging.getLogger(__name__).warning(family.warning)
    patterns, tokenizer = family.patterns(), text.tokenizer
    special = {token_id: tokenizer.token_text(token_id) for token_id in tokenizer.special_ids}
    context_tokens = settings.context_tokens or text.context_tokens
    return ServedModel(
        settings=settings,
        text=text,
        context_tokens=context_tokens,
        sampling_defaults=_load_sampling_defaults(settings, text),
        reranker=Reranker(settings, text, context_tokens) if settings.task == "rerank" else None,
        whisper=Whisper(settings, text) if settings.task == "transcribe" else None,
        embed_template=_load_embed_template(settings, text, family),
        family=family,
        vision=describe_vision(settings, text.description.folder if text.description else None),
        marks={token_id: mark for token_id, mark in special.items() if family.shipped or mark in patterns},
        constraints=Constraints(tokenizer, patterns),
    )


def _load_embed_template(settings: ModelSettings, text: ModelText, family: Family) -> InputTemplate | None:
    modalities = (text.description and text.description.sentence.get("modality_config")) or ()
    if settings.task != "embed" or "message" not in modalities:
        return None
    chat = family.templates.get("default")
    if chat and (template := InputTemplate.load(chat.source, ["user"], settings, text)):
        return template
    raise StartFailed(
        f"'{settings.name}' embeds each text as a user's message, and has no template that writes one. "
        "Set 'chat_template'."
    )


def _load_sampling_defaults(settings: ModelSettings, text: ModelText) -> dict[str, Any]:
    """Like vLLM, this reads the numbers of a `generation_config.json` and not its `do_sample`."""
    if settings.task != "generate":
        return {}
    if (source := settings.generation_config).lower() == "auto":
        stored = text.description.generation if text.description else {}
    elif source.lower() in ("none", "vllm"):
        stored = {}
    elif (path := Path(source).expanduser() / "generation_config.json").is_file():
        stored = read_json(path)
    else:
        raise StartFailed(f"'generation_config' must be auto, none or a folder, and {path} does not exist.")
    own = settings.sampling_defaults.model_dump(exclude_none=True)
    names = {"max_new_tokens" if name == "max_tokens" else name for name in SamplingDefaults.model_fields}
    try:
        read = SamplingDefaults.model_validate({name: stored.get(name) for name in names - own.keys()})
    except ValidationError as error:
        first = error.errors()[0]
        raise StartFailed(
            f"'{first['loc'][0]}' in the generation_config.json of '{settings.name}' is not valid. "
            f"{first['msg']}. Give another in 'sampling_defaults'."
        ) from None
    return {**read.model_dump(exclude_none=True), **own}
