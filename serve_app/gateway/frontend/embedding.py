"""Texts to embed: their token ids, and their vectors' size and length."""

import re
from dataclasses import dataclass

import numpy as np

from serve_app.core.errors import ContextExceeded, InvalidRequest
from serve_app.core.prompt import Chat
from serve_app.gateway.frontend.prompts import check_prompt_ids, context_exceeded, render
from serve_app.gateway.frontend.served_model import ServedModel
from serve_app.gateway.frontend.task import NO_LIMIT
from serve_app.gateway.text.tokenizer.tokenizer import check_unicode
from serve_app.models.files import read_json

# These were trained so that the start of a vector is a vector too, and their files do not say so.
_MATRYOSHKA = re.compile(
    r"qwen3(-vl)?-embedding|embeddinggemma|mxbai-embed-(large|xsmall)|arctic-embed-\w+-v(1\.5|2)"
    r"|gte-multilingual-base|modernbert-embed|nomic-embed-text-v2",
    re.IGNORECASE,
)


@dataclass(frozen=True, kw_only=True)
class EmbedOptions:
    keep_tokens: int | None = None  # cut each input to this many; NO_LIMIT is as many as fit
    special: bool = True  # put the tokenizer's special tokens around a text
    prompt_name: str | None = None  # None is the model's default prompt, and "" is none
    dimensions: int | None = None
    unit_length: bool | None = None  # with None, the model's own files decide
    salt: str | None = None


def encode_input(
    given: str | list[int] | Chat, model: ServedModel, options: EmbedOptions
) -> tuple[list[int], bool]:
    """The ids, and whether the input was cut, which happens only on request."""
    keep, special = model.context_tokens, options.special
    if options.keep_tokens and options.keep_tokens != NO_LIMIT:
        keep = min(options.keep_tokens, keep)
    param = "messages" if isinstance(given, Chat) else "input"
    if isinstance(given, list):
        _check_own_ids(given, model, framed=special)
        ids, cut = given[:keep], len(given) > keep
    elif isinstance(given, str) and model.embed_template:
        check_unicode(given, param)
        ids, cut = model.embed_template.encode([given], [None], prompt_of(model, options), keep, param)
    else:
        text = render(given, model) if isinstance(given, Chat) else prompt_of(model, options) + given
        check_unicode(text, param)
        text = _cleaned(text, model)
        ids = model.text.tokenizer.encode_start(text, keep + 1, special=special)
        if cut := len(ids) > keep:
            ids = model.text.tokenizer.encode_start(text, keep, special=special)
    if cut and options.keep_tokens is None:
        raise _too_long(model, param)
    check_prompt_ids(ids, model, param)
    return ids, cut


def _cleaned(text: str, model: ServedModel) -> str:
    """As sentence-transformers prepares a plain text for a model that it saved."""
    saved = model.text.description.sentence if model.text.description else {}
    if model.settings.task != "embed" or not saved or model.embed_template:
        return text
    return text.strip().lower() if saved.get("do_lower_case") else text.strip()


def prompt_of(model: ServedModel, options: EmbedOptions) -> str:
    """What goes before each text, as in sentence-transformers."""
    description, name = model.text.description, options.prompt_name
    if name is None:
        return description.default_prompt if description and model.settings.task == "embed" else ""
    prompts = (description and description.sentence.get("prompts")) or {}
    if name and name not in prompts:
        names = ", ".join(f"'{each}'" for each in (*prompts, ""))
        raise InvalidRequest(f"'prompt_name' must be one of this model's: {names}.", "prompt_name")
    return prompts.get(name) or ""


def check_pooling(model: ServedModel, options: EmbedOptions) -> None:
    """Engines pool all of an input's tokens, so a prompt that must be left out would change the vector."""
    if (description := model.text.description) and prompt_of(model, options) and not model.embed_template:
        for pooling in map(read_json, description.folder.glob("*_Pooling/config.json")):
            last_only = pooling.get("pooling_mode") == "lasttoken" or pooling.get("pooling_mode_lasttoken")
            if pooling.get("include_prompt") is False and not last_only:
                raise InvalidRequest(
                    f"'{model.settings.name}' leaves its prompt out of the pooling (include_prompt: false), "
                    """which is not supported. Send "prompt_name": "" to embed with no prompt.""",
                    "prompt_name",
                )


def finished(vectors: list[list[float]], model: ServedModel, options: EmbedOptions) -> list[list[float]]:
    """The engine's vectors, with the size and length that the request asks for."""
    size, unit_length = len(vectors[0]), options.unit_length
    if options.dimensions is not None and options.dimensions != size:
        _check_dimensions(options.dimensions, size, model)
        vectors, unit_length = [vector[: options.dimensions] for vector in vectors], unit_length is not False
    if not unit_length:
        return vectors
    rows = np.array(vectors)
    return list((rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(min=1e-12)).tolist())


def _check_dimensions(wanted: int, size: int, model: ServedModel) -> None:
    description, settings = model.text.description, model.settings
    config = {**description.config, **description.sentence} if description else {}
    trained = None if settings.matryoshka else config.get("matryoshka_dimensions")
    stated = trained or config.get("is_matryoshka") or config.get("truncate_dim")
    known = stated or _MATRYOSHKA.search(f"{settings.model} {config.get('_name_or_path')}")
    if not (known if settings.matryoshka is None else settings.matryoshka):
        remedy = "Leave it out. If the model was trained for shorter ones, give it 'matryoshka: true'."
    elif trained and wanted not in trained:
        remedy = f"Ask for one of: {', '.join(map(str, trained))}."
    elif not 0 < wanted < size:
        remedy = f"Ask for 1 to {size}."
    else:
        return
    raise InvalidRequest(
        f"'dimensions' is {wanted}, but this model's vectors have {size}. {remedy}", "dimensions"
    )


def _too_long(model: ServedModel, param: str) -> ContextExceeded:
    remedy = "Shorten or split it"
    if model.settings.task == "embed":
        remedy += """, or send "truncate_prompt_tokens": -1 to embed only its start"""
    return context_exceeded(model.context_tokens, f"A text in '{param}' has more. {remedy}.", param)


def _check_own_ids(ids: list[int], model: ServedModel, *, framed: bool) -> None:
    """Another tokenizer's ids spell another text, whose vector would pass for the right one."""
    before, after = model.text.tokenizer.frame_ids
    if not ids or min(ids) < 0:
        return
    if max(ids) >= model.text.vocab_size:
        fault = f"some are outside its vocabulary (0 to {model.text.vocab_size - 1})"
    elif framed and (ids[: len(before)] != before or ids[len(ids) - len(after) :] != after):
        fault = f"its own look like [{', '.join(map(str, (*before, '...', *after)))}]"
    else:
        return
    raise InvalidRequest(
        f"The token ids in 'input' are not this model's: {fault}. Send text. LangChain's OpenAIEmbeddings "
        "sends tiktoken's ids unless you pass check_embedding_ctx_length=False.",
        "input",
    )
