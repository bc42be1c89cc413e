"""A constraint backend that takes the gateway's grammars as they are. Runs in the engine core.

Unlike vLLM's own, it compiles a grammar once, knows all of a model's end tokens, and logs no output.
"""

import json
from itertools import takewhile
from typing import Any

import numpy as np
from llguidance import LLMatcher
from llguidance.hf import from_tokenizer
from llguidance.torch import allocate_token_bitmask
from vllm.v1.structured_output.backend_types import StructuredOutputBackend, StructuredOutputGrammar

from serve_app.engines.matchers import Matchers

# vLLM takes Lark, but not llguidance's serialised form. So that rides in a comment of a trivial
# grammar, which also spares the replica's own process from compiling it. vLLM's own backend would
# answer ".", so nothing is wrapped for a client before this hook has passed its trial.
_ENVELOPE = 'start: "."\n// '


def wrap_grammar(grammar: str) -> str:
    return _ENVELOPE + json.dumps(grammar)


def install_backend(manager: Any, config: Any) -> None:
    backend = _Backend(config, tokenizer=manager.tokenizer, vocab_size=config.model_config.get_vocab_size())
    if hasattr(manager, "backends"):
        manager.backends["guidance"] = backend
    else:  # vLLM 0.32
        manager.backend = backend


class _Backend(StructuredOutputBackend):  # type: ignore[misc]
    def __init__(self, config: Any, *, tokenizer: Any, vocab_size: int) -> None:
        super().__init__(config, tokenizer, vocab_size)
        if (vocabulary := getattr(tokenizer, "llg_tokenizer", None)) is None:
            # Many chat models end a turn with a token that only their generation config lists.
            listed = config.model_config.try_get_generation_config().get("eos_token_id")
            ids = [tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])]
            end_ids = [token_id for token_id in dict.fromkeys(ids) if token_id is not None]
            vocabulary = from_tokenizer(tokenizer, max(vocab_size, len(tokenizer)), end_ids or None)
        self._matchers, self._end_ids = Matchers(vocabulary), frozenset(vocabulary.eos_tokens)

    def compile_grammar(self, request_type: Any, grammar_spec: str, stop_token_ids: Any = None) -> Any:
        matcher = self._matchers.fresh(json.loads(grammar_spec.removeprefix(_ENVELOPE)))
        if matcher.is_error():
            raise ValueError("The constraint does not compile.")
        return _Grammar(matcher, self._end_ids)

    def allocate_token_bitmask(self, max_num_seqs: int) -> Any:
        return allocate_token_bitmask(max_num_seqs, self.vocab_size)

    def destroy(self) -> None:
        pass


class _Grammar(StructuredOutputGrammar):  # type: ignore[misc]
    """An end token never reaches the matcher, which counts it in a rollback only some of the time.

    With speculative decoding, vLLM accepts the drafted tokens one by one and then rolls them back.
    """

    def __init__(self, matcher: LLMatcher, end_ids: frozenset[int]) -> None:
        self._matcher, self._end_ids, self._ended = matcher, end_ids, False

    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool:
        if self._ended:
            return True
        matcher = self._matcher
        text = tokens if self._end_ids.isdisjoint(tokens) else self._before_end(tokens)
        taken, end = matcher.try_consume_tokens(text), tokens[len(text) : len(text) + 1]
        # A matcher in error allows the end of the sequence, which would pass for a valid reply.
        if matcher.is_error():
            return False
        if taken < len(text) or (end and not (matcher.is_accepting() or matcher.validate_tokens(end))):
            matcher.rollback(taken)
            return False
        self._ended = bool(end)
        return True

    def validate_tokens(self, tokens: list[int]) -> list[int]:
        if self._ended or self._matcher.is_stopped():
            return []
        return tokens[: self._matcher.validate_tokens(self._before_end(tokens))]

    def rollback(self, num_tokens: int) -> None:
        if num_tokens:
            self._matcher.rollback(num_tokens - self._ended)
            self._ended = False

    def fill_bitmask(self, bitmask: Any, batch_index: int) -> None:
        # The tokenizer may have a few more tokens than the model.
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.int32)
        bitmask.numpy()[batch_index] = mask[: bitmask.shape[1]]

    def is_terminated(self) -> bool:
        return self._ended

    def reset(self) -> None:
        self._matcher.reset()
        self._ended = False

    def _before_end(self, tokens: list[int]) -> list[int]:
        """Drafts are padded with -1."""
        return list(takewhile(lambda token_id: token_id >= 0 and token_id not in self._end_ids, tokens))
