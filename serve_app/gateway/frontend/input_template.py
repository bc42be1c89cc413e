"""The template in which an embedder or a reranker reads plain texts, as in sentence-transformers."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Self

from serve_app.config.model import ModelSettings
from serve_app.core.errors import ContextExceeded, InvalidRequest
from serve_app.gateway.text.chat.sandbox import compile_template
from serve_app.gateway.text.model import ModelText


class InputTemplate:
    """Each text is a turn with one of `roles`. An instruction, if there is one, is a system turn."""

    def __init__(
        self, source: str, roles: Sequence[str], settings: ModelSettings, text: ModelText, *, as_parts: bool
    ) -> None:
        saved = text.description.sentence if text.description else {}
        variables = (saved.get("processing_kwargs") or {}).get("chat_template") or {}
        self._variables = variables | settings.chat_template_kwargs
        self._render, self._tokenizer = compile_template(source, text.named_tokens), text.tokenizer
        self._roles, self._as_parts = roles, as_parts
        samples, instruction = [f"a sample {role}" for role in roles], "a sample instruction"
        written = self._write(samples, "")
        self._writes_all = all(sample in written for sample in samples)
        self.takes_instruction = False
        with suppress(InvalidRequest):
            self.takes_instruction = instruction in self._write(samples, instruction)
        # vLLM adds the tokenizer's special tokens to a template from the settings, and a multimodal model's
        # processor adds them to its own. BOS must not come twice.
        multimodal = {"image", "audio", "video"} & set(saved.get("modality_config") or ())
        bos = text.named_tokens.get("bos_token")
        self._special = bool(settings.chat_template or multimodal) and not (bos and written.startswith(bos))

    @classmethod
    def load(cls, source: str, roles: Sequence[str], settings: ModelSettings, text: ModelText) -> Self | None:
        """None if the template does not write every role, whether its content is a string or a list."""
        for as_parts in (False, True):
            with suppress(InvalidRequest):
                if (template := cls(source, roles, settings, text, as_parts=as_parts))._writes_all:
                    return template
        return None

    def encode(
        self, texts: Sequence[str], caps: Sequence[int | None], instruction: str, limit: int, param: str
    ) -> tuple[list[int], bool]:
        """At most `limit` ids, and whether a text was cut. The template stays whole: its end is pooled."""
        tokenizer, escape = self._tokenizer, self._tokenizer.controls.escape
        most_chars = (limit + 1) * tokenizer.longest_token_chars
        whole = [
            tokenizer.encode_start(escape(text[:most_chars]), limit + 1, special=False) for text in texts
        ]
        sizes = [min(len(ids), cap or limit, limit) for ids, cap in zip(whole, caps, strict=True)]
        while True:
            kept = [
                text if size == len(ids) else tokenizer.decode(ids[:size])
                for text, ids, size in zip(texts, whole, sizes, strict=True)
            ]
            written = self._write(list(map(escape, kept)), escape(instruction))
            ids = tokenizer.encode_start(written, 4 * limit, special=self._special)
            if len(ids) <= limit:
                return ids, kept != list(texts)
            if (budget := sum(sizes) - (len(ids) - limit)) < len(texts):
                what = "a query and a document" if len(texts) == 2 else "a text"
                raise ContextExceeded(
                    f"The model's prompt leaves no room for {what} in {limit} tokens.", param
                )
            # From the shortest up, so that what a short text leaves of its share goes to the longer one.
            for done, at in enumerate(sorted(range(len(sizes)), key=sizes.__getitem__)):
                sizes[at] = min(sizes[at], budget // (len(sizes) - done))
                budget -= sizes[at]

    def _write(self, texts: Sequence[str], instruction: str) -> str:
        turns, variables = list(zip(self._roles, texts, strict=True)), self._variables
        if instruction:
            turns, variables = [("system", instruction), *turns], variables | {"instruction": instruction}
        messages = [
            {"role": role, "content": [{"type": "text", "text": text}] if self._as_parts else text}
            for role, text in turns
        ]
        return self._render(messages, None, bool(variables.get("add_generation_prompt")), variables)
