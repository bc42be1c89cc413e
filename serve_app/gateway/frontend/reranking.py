"""Pairs of texts for a cross-encoder, cut and scored as sentence-transformers' `CrossEncoder` does it."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from serve_app.config.model import ModelSettings
from serve_app.core.errors import InvalidRequest, StartFailed
from serve_app.gateway.frontend.input_template import InputTemplate
from serve_app.gateway.text.chat.template import template_source
from serve_app.gateway.text.model import ModelText
from serve_app.gateway.text.tokenizer.tokenizer import check_unicode
from serve_app.models.description import ModelDescription

_ACTIVATIONS: dict[str, Callable[[float], float]] = {
    "Identity": float,
    "Sigmoid": lambda logit: (1 + math.tanh(logit / 2)) / 2,  # this form cannot overflow
    "Tanh": math.tanh,
}
_ROLES = "query", "document"
_NAMES_QUERY = re.compile(r"""["']query["']""")


@dataclass(frozen=True, kw_only=True)
class ScoreOptions:
    # The most tokens to keep. Whatever then exceeds the context is cut from the longer text.
    query_tokens: int | None = None
    document_tokens: int | None = None
    pair_tokens: int | None = None
    instruction: str | None = None  # for the template, in place of the model's default prompt
    activated: bool = True  # if false, a score is the model's logit
    salt: str | None = None


class EncodedPair(NamedTuple):
    ids: list[int]
    truncated: bool
    second_text_at: int | None = None  # where the document's token type begins, if the model has types


class Reranker:
    def __init__(self, settings: ModelSettings, text: ModelText, context_tokens: int) -> None:
        """Raises `StartFailed` for a model that gives no score, or whose input cannot be written."""
        self._tokenizer, self._context_tokens, description = text.tokenizer, context_tokens, text.description
        self.activation = _activation(settings, description) if description else _ACTIVATIONS["Sigmoid"]
        self._prompt = description.default_prompt if description else ""
        self._typed = description is not None and description.config.get("type_vocab_size", 0) > 1
        self._template = _pair_template(settings, text)
        if description and not self._template and not self._separates():
            raise StartFailed(
                f"'{settings.model}' needs a prompt around its two texts: its tokenizer puts no separator "
                "between them. Set 'chat_template' to the prompt of its model card (docs/api/rerank.md)."
            )

    def encode(self, pair: tuple[str, str], options: ScoreOptions) -> EncodedPair:
        check_unicode(pair[0], "query")
        check_unicode(pair[1], "documents")
        if options.instruction and not (self._template and self._template.takes_instruction):
            raise InvalidRequest(
                "This model's prompt has no place for 'instruction'. Put it in the query.", "instruction"
            )
        limit = min(options.pair_tokens or self._context_tokens, self._context_tokens)
        caps = options.query_tokens, options.document_tokens
        if self._template:
            instruction = options.instruction or self._prompt
            return EncodedPair(*self._template.encode(pair, caps, instruction, limit, "documents"))
        pair = self._prompt + pair[0], pair[1]
        ids, types = self._tokenizer.encode_pair(pair, caps, limit)
        if not ids:
            raise InvalidRequest("The query and a document are both empty.", "documents")
        cut = len(ids) >= limit or any(caps)
        cut = cut and len(self._tokenizer.encode_pair(pair, (None, None), len(ids) + 1)[0]) > len(ids)
        return EncodedPair(ids, cut, types.index(1) if self._typed and 1 in types else None)

    def _separates(self) -> bool:
        """Whether the tokenizer marks where the query ends. A language model's at most repeats its BOS."""
        encoding = self._tokenizer.backend.encode("a", "a")
        own = [at for at, special in enumerate(encoding.special_tokens_mask) if not special]
        marks = {encoding.ids[at] for at in range(own[0], own[-1]) if at not in own}
        return bool(marks - {self._tokenizer.bos_id})


def _pair_template(settings: ModelSettings, text: ModelText) -> InputTemplate | None:
    """A template for the roles `query` and `document`. Many rerankers inherit one that is only for chat."""
    if not settings.chat_template:
        own = text.templates.get("default", "")
        return InputTemplate.load(own, _ROLES, settings, text) if _NAMES_QUERY.search(own) else None
    if template := InputTemplate.load(template_source(settings.chat_template), _ROLES, settings, text):
        return template
    raise StartFailed(
        f"The 'chat_template' of '{settings.name}' must write the roles 'query' and 'document'."
    )


def _activation(settings: ModelSettings, description: ModelDescription) -> Callable[[float], float]:
    config = description.config
    classifies = any(name.endswith("ForSequenceClassification") for name in config.get("architectures") or ())
    if not classifies or len(config.get("id2label") or range(config.get("num_labels", 2))) != 1:
        raise StartFailed(
            f"'{settings.model}' is not a cross-encoder. 'task: rerank' needs a model for sequence "
            "classification with one label, such as cross-encoder/ms-marco-MiniLM-L6-v2."
        )
    name = (
        description.sentence.get("activation_fn")
        or config.get("sentence_transformers", {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
        or "Sigmoid"
    ).rpartition(".")[2]
    if name not in _ACTIVATIONS:
        raise StartFailed(f"'{settings.model}' scores with the function '{name}', which is not supported.")
    return _ACTIVATIONS[name]
