"""What the simulated engine writes: a function of the prompt, its sound, the adapter and the position.

Settings that only reshape a real model's probabilities, such as temperature, change nothing.
"""

import re
import zlib
from array import array
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from serve_app.config.model import ModelSettings
from serve_app.core.errors import GenerationFailed, InvalidRequest, StartFailed
from serve_app.core.events import Event, Finish, Logprob
from serve_app.core.request import AUDIO_BYTES_PER_S, Request
from serve_app.core.simulated import EOS_ID, FIRST_WORD_ID, SPEECH_VOCAB_SIZE, TOKEN_BYTES, VOCAB_SIZE, WORDS

_WORDS_PER_S, _TIMESTAMPS_PER_S = 3, 50
_CLOSERS = '"}]'
_VISIBLE = "".join(map(chr, range(33, 127)))


@dataclass(frozen=True, kw_only=True)
class Vocabulary:
    size: int
    eos_ids: Sequence[int]
    word_ids: Sequence[int]  # what a free reply is made of
    char_ids: Sequence[int]  # what a constrained one is made of, as far as it can be
    closer_ids: Sequence[int]
    grammar_tokenizer: Callable[[], LLTokenizer]


class _BuiltInTokenizer:
    eos_token_id = EOS_ID
    bos_token_id = None
    tokens = TOKEN_BYTES
    special_token_ids = (EOS_ID,)

    def __call__(self, text: bytes | str) -> list[int]:
        return list(text.encode() if isinstance(text, str) else text)


@cache
def _grammar_tokenizer() -> LLTokenizer:
    vocabulary: Any = _BuiltInTokenizer()
    return LLTokenizer(TokenizerWrapper(vocabulary))


BUILT_IN = Vocabulary(
    size=VOCAB_SIZE,
    eos_ids=[EOS_ID],
    word_ids=range(FIRST_WORD_ID, VOCAB_SIZE),
    char_ids=_VISIBLE.encode(),
    closer_ids=_CLOSERS.encode(),
    grammar_tokenizer=_grammar_tokenizer,
)
BUILT_IN_SPEECH = replace(BUILT_IN, size=SPEECH_VOCAB_SIZE)


def load_vocabulary(model: ModelSettings) -> Vocabulary:
    """The vocabulary of the model's `tokenizer`. Blocks while it downloads."""
    from serve_app.models.tokenizer import read_tokenizer

    files = read_tokenizer(model)
    backend, added = files.backend, files.backend.get_added_tokens_decoder()

    def ids_of(chars: str) -> list[int]:
        return [id for char in chars if (id := backend.token_to_id(char)) is not None]

    spelt = [backend.encode(word, add_special_tokens=False).ids for word in WORDS]
    word_ids = [ids[0] for ids in spelt if len(ids) == 1] or [ids[-1] for ids in spelt if ids]
    if not (word_ids := [id for id in word_ids if id not in added]):
        raise StartFailed(f"The tokenizer '{model.tokenizer}' has no token for a simulated reply's words.")
    grammars: LLTokenizer | None = None
    if model.task == "generate" and files.eos_ids:
        with suppress(ValueError):  # it reads byte-level and SentencePiece vocabularies
            grammars = LLTokenizer(
                backend.to_str(), max(files.vocab_size, backend.get_vocab_size()), files.eos_ids
            )

    def grammar_tokenizer() -> LLTokenizer:
        if grammars is None:
            raise InvalidRequest(f"A constraint cannot be enforced with the tokenizer of '{model.name}'.")
        return grammars

    return Vocabulary(
        size=files.vocab_size,
        eos_ids=files.eos_ids,
        word_ids=word_ids,
        char_ids=ids_of(_VISIBLE),
        closer_ids=ids_of(_CLOSERS),
        grammar_tokenizer=grammar_tokenizer,
    )


def _draw(seed: int, position: int) -> int:
    mixed = (seed + position + 1) * 0x9E3779B1 & 0xFFFFFFFF
    return ((mixed ^ mixed >> 15) * 0x85EBCA6B & 0xFFFFFFFF) >> 13


def _logprob(token_id: int, size: int, alternatives: int, listed: Sequence[int] = ()) -> Logprob:
    ranks = sorted({0, *((other - token_id) % size for other in listed)}) if listed else range(alternatives)
    return Logprob(-0.7, [((token_id + rank) % size, -0.7 * (rank + 1)) for rank in ranks], 1)


class SimulatedReply:
    """One request's reply, a token at a time."""

    def __init__(self, request: Request, reply_tokens: int | None, vocabulary: Vocabulary) -> None:
        self._request, self._vocabulary, self._words = request, vocabulary, vocabulary.word_ids
        self._seed = zlib.crc32(array("I", request.prefix_ids), zlib.crc32(request.audio))
        if request.adapter:
            self._seed = zlib.crc32(request.adapter.digest.encode(), self._seed)
        self._reply_tokens = reply_tokens
        self.output_ids = list(request.delivered_ids)
        sampling = request.sampling
        self._stop_ids = {*sampling.stop_token_ids, *([] if sampling.ignore_eos else vocabulary.eos_ids)}
        self._matcher = None
        if request.grammar is not None:
            self._matcher = LLMatcher(vocabulary.grammar_tokenizer(), request.grammar, log_level=0)
            self._matcher.consume_tokens(self.output_ids)
        shaped = request.grammar is not None or sampling.allowed_token_ids is not None
        shaped |= bool(sampling.logit_bias or sampling.bad_word_ids or sampling.stop_token_ids)
        # Between the first token and this position there are only words, which benchmarks want cheaply.
        last = request.max_tokens
        if reply_tokens is not None and not sampling.ignore_eos:
            last = min(last, reply_tokens)
        self._plain_before = 0 if shaped or sampling.logprobs is not None else last - 1

    def next_event(self) -> Event:
        if 0 < (position := len(self.output_ids)) < self._plain_before:
            self.output_ids.append(word_id := self._words[_draw(self._seed, position) % len(self._words)])
            return Event([word_id])
        request, sampling, size = self._request, self._request.sampling, self._vocabulary.size
        token_id = self._choose(position)
        self.output_ids.append(token_id)
        finish: Finish | None = None
        if token_id in self._stop_ids:
            finish = "stop"
        elif position + 1 >= request.max_tokens:
            finish = "length"
        event = Event([token_id], finish)
        if sampling.logprobs is not None:
            event.logprobs = [_logprob(token_id, size, sampling.logprobs, sampling.logprob_token_ids)]
        if position == 0 and sampling.prompt_logprobs is not None:
            event.prompt_logprobs = [
                _logprob(id, size, sampling.prompt_logprobs) for id in request.prompt_ids[1:]
            ]
        return event

    def _choose(self, position: int) -> int:
        draw, sampling = _draw(self._seed, position), self._request.sampling
        if self._matcher is not None:
            return self._choose_allowed(self._matcher, draw)
        wanted = self._words[draw % len(self._words)]
        if self._request.audio and sampling.allowed_token_ids is None:
            # Like Whisper, it ends with the time of the last word. Its prompt ends with the time zero.
            heard_s = len(self._request.audio) / AUDIO_BYTES_PER_S
            ending = self._request.prompt_ids[-1] + int(heard_s * _TIMESTAMPS_PER_S), *self._stop_ids
            return wanted if (over := position - 1 - int(heard_s * _WORDS_PER_S)) < 0 else ending[over]
        if self._reply_tokens is not None and position + 1 >= self._reply_tokens and not sampling.ignore_eos:
            wanted = next(iter(self._vocabulary.eos_ids), wanted)
        banned = self._banned() if sampling.bad_word_ids else set()
        if position < sampling.min_tokens:
            banned |= self._stop_ids
        if not sampling.logit_bias and sampling.allowed_token_ids is None and wanted not in banned:
            return wanted
        likely = sorted({wanted, *sampling.logit_bias, *self._words, *self._vocabulary.char_ids})
        if not (choices := [id for id in sampling.allowed_token_ids or likely if id not in banned]):
            raise GenerationFailed(
                "'allowed_token_ids', 'bad_words' and 'min_tokens' leave no token to write."
            )
        bias = sampling.logit_bias
        return max(choices, key=lambda id: bias.get(id, 0) + (id == wanted) + (id in self._words) / 2)

    def _banned(self) -> set[int]:
        runs = self._request.sampling.bad_word_ids
        return {last for *start, last in runs if not start or self.output_ids[-len(start) :] == start}

    def _choose_allowed(self, matcher: LLMatcher, draw: int) -> int:
        mask, banned, vocabulary = matcher.compute_bitmask(), self._banned(), self._vocabulary

        def allowed(ids: Iterable[int]) -> list[int]:
            return [id for id in ids if mask[id >> 3] >> (id & 7) & 1 and id not in banned]

        set_bytes = (found.start() for found in re.finditer(b"[^\0]", mask))
        # Leaning towards closing brackets and visible characters keeps values short.
        choices = (
            allowed(vocabulary.eos_ids)[:1]
            or allowed(vocabulary.closer_ids if draw % 3 == 0 else ())
            or allowed(vocabulary.char_ids)
            or allowed(8 * at + bit for at in set_bytes for bit in range(8))
        )
        if matcher.is_error() or not choices:
            raise GenerationFailed("The constraint could not be followed any further.")
        token_id = choices[draw // 3 % len(choices)]
        if token_id not in vocabulary.eos_ids:
            matcher.consume_token(token_id)
        return token_id
