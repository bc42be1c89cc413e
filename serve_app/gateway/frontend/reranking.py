"""Pairs of texts for a cross-encoder, cut and scored as sentence-transformers' `CrossEncoder` does it."""

import math
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from serve_app.config.model import ModelSettings
from serve_app.core.errors import ContextExceeded, InvalidRequest, StartFailed
from serve_app.gateway.text.chat.sandbox import compile_template
from serve_app.gateway.text.chat.template import template_source
from serve_app.gateway.text.model import ModelText
from serve_app.gateway.text.tokenizer.tokenizer import check_unicode
from serve_app.models.description import ModelDescription

_ACTIVATIONS: dict[str, Callable[[float], float]] = {
    "Identity": float,
    "Sigmoid": lambda logit: (1 + math.tanh(logit / 2)) / 2,  # this form cannot overflow
    "Tanh": math.tanh,
}
_PAIR_ROLES = re.compile(r"""["']query["']""")
_SAMPLES = "a sample query", "a sample document", "a sample instruction"

_WritePair = Callable[[str, str, str], str]
"""From a query, a document and an instruction, which may be empty, to the model's input."""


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
        self._write = _pair_template(settings, text)
        if self._write:
            # As in vLLM, a template from the settings gets the tokenizer's special tokens, but BOS only once.
            bos = text.named_tokens.get("bos_token")
            self._special = bool(settings.chat_template) and not (
                bos and self._write("", "", "").startswith(bos)
            )
        elif description and not self._separates():
            raise StartFailed(
                f"'{settings.model}' needs a prompt around its two texts: its tokenizer puts no separator "
                "between them. Set 'chat_template' to the prompt of its model card (docs/api/rerank.md)."
            )
        self._takes_instruction = bool(
            self._write and all(each in self._write(*_SAMPLES) for each in _SAMPLES)
        )

    def encode(self, pair: tuple[str, str], options: ScoreOptions) -> EncodedPair:
        check_unicode(pair[0], "query")
        check_unicode(pair[1], "documents")
        if options.instruction and not self._takes_instruction:
            raise InvalidRequest(
                "This model's prompt has no place for 'instruction'. Put it in the query.", "instruction"
            )
        limit = min(options.pair_tokens or self._context_tokens, self._context_tokens)
        if self._write:
            return self._encode_written(self._write, pair, options, limit)
        pair, caps = (self._prompt + pair[0], pair[1]), (options.query_tokens, options.document_tokens)
        ids, types = self._tokenizer.encode_pair(pair, caps, limit)
        if not ids:
            raise InvalidRequest("The query and a document are both empty.", "documents")
        cut = len(ids) >= limit or any(caps)
        cut = cut and len(self._tokenizer.encode_pair(pair, (None, None), len(ids) + 1)[0]) > len(ids)
        return EncodedPair(ids, cut, types.index(1) if self._typed and 1 in types else None)

    def _encode_written(
        self, write: _WritePair, pair: tuple[str, str], options: ScoreOptions, limit: int
    ) -> EncodedPair:
        """Only the texts are cut, since the model scores at the end of its template."""
        tokenizer, instruction = self._tokenizer, options.instruction or self._prompt
        whole = [tokenizer.encode_start(text, limit + 1, special=False) for text in pair]
        caps = (options.query_tokens, options.document_tokens)
        sizes = [min(len(ids), cap or limit, limit) for ids, cap in zip(whole, caps, strict=True)]
        while True:
            query, document = (
                text if size == len(ids) else tokenizer.decode(ids[:size])
                for text, ids, size in zip(pair, whole, sizes, strict=True)
            )
            written = write(*map(tokenizer.controls.escape, (query, document, instruction)))
            ids = tokenizer.encode_start(written, 4 * self._context_tokens, special=self._special)
            if len(ids) <= limit:
                return EncodedPair(ids, (query, document) != pair)
            if (budget := sum(sizes) - (len(ids) - limit)) < 2:
                raise ContextExceeded(
                    f"The model's prompt leaves no room for a query and a document in {limit} tokens.",
                    "documents",
                )
            shorter = int(sizes[0] > sizes[1])
            sizes[shorter] = min(sizes[shorter], budget // 2)
            sizes[1 - shorter] = budget - sizes[shorter]

    def _separates(self) -> bool:
        """Whether the tokenizer marks where the query ends. A language model's at most repeats its BOS."""
        encoding = self._tokenizer.backend.encode("a", "a")
        own = [at for at, special in enumerate(encoding.special_tokens_mask) if not special]
        marks = {encoding.ids[at] for at in range(own[0], own[-1]) if at not in own}
        return bool(marks - {self._tokenizer.bos_id})


def _pair_template(settings: ModelSettings, text: ModelText) -> _WritePair | None:
    """A template for the roles `query` and `document`. Many rerankers inherit one that is only for chat."""
    source = (
        template_source(settings.chat_template)
        if settings.chat_template
        else text.templates.get("default", "")
    )
    if not (settings.chat_template or _PAIR_ROLES.search(source)):
        return None
    render = compile_template(source, text.named_tokens)
    saved = (text.description.sentence.get("processing_kwargs") if text.description else None) or {}
    variables = (saved.get("chat_template") or {}) | settings.chat_template_kwargs

    def writer(content: Callable[[str], Any]) -> _WritePair:
        def write(query: str, document: str, instruction: str) -> str:
            turns = [("system", instruction)] * bool(instruction) + [("query", query), ("document", document)]
            messages = [{"role": role, "content": content(words)} for role, words in turns]
            extra = variables | ({"instruction": instruction} if instruction else {})
            return render(messages, None, bool(variables.get("add_generation_prompt")), extra)

        return write

    for write in (writer(str), writer(lambda words: [{"type": "text", "text": words}])):
        with suppress(InvalidRequest):
            if _SAMPLES[0] in (written := write(*_SAMPLES[:2], "")) and _SAMPLES[1] in written:
                return write
    if not settings.chat_template:
        return None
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
