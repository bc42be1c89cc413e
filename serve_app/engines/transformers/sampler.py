"""Choosing one request's next token. The steps and their order are vLLM's."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from serve_app.core.errors import GenerationFailed, NotANumber
from serve_app.core.events import Event, Finish, Logprob
from serve_app.core.request import GREEDY_BELOW, Request
from serve_app.engines.checks import check_options

Logits = NDArray[np.float32]

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity
_LARGEST = float(np.finfo(np.float32).max)
# The options of `Sampling` that are applied below. A request that uses any other is refused.
_APPLIED = {
    *("temperature", "top_p", "top_k", "min_p", "seed", "logit_bias", "allowed_token_ids"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
    *("min_tokens", "ignore_eos", "stop_token_ids"),
}


class Sampler:
    """One request's output so far, and the rules for the rest of it."""

    def __init__(self, request: Request, eos_ids: frozenset[int], matcher: LLMatcher | None = None) -> None:
        check_options(request.sampling, _APPLIED, "transformers")
        self._request = request
        self._sampling = sampling = request.sampling
        self._matcher = matcher
        # After a grammar's end no token is valid, so `ignore_eos` cannot apply.
        ignore_eos = sampling.ignore_eos and matcher is None
        self._stop_ids = {*sampling.stop_token_ids, *(() if ignore_eos else eos_ids)}
        self._held_back_ids = [*sampling.stop_token_ids, *eos_ids]
        self._counts = Counter(request.delivered_ids)
        self._output_ids = list(request.delivered_ids)
        self._prompt_ids = np.unique(request.prompt_ids)
        self._seed = None if sampling.seed is None else sampling.seed % 2**64
        if matcher and request.delivered_ids and not matcher.consume_tokens(request.delivered_ids):
            raise GenerationFailed("The output so far does not fit the constraint.")

    def next(self, logits: Logits) -> Event:
        """Choose a token. `logits` is overwritten."""
        if self._matcher:
            self._constrain(self._matcher, logits)
        wanted = self._sampling.logprobs
        unadjusted = logits if wanted is None else logits.copy()
        with np.errstate(over="ignore", divide="ignore", invalid="ignore"):
            self._adjust(logits)
            token_id = self._draw(logits)
        if logits[token_id] == -np.inf:
            raise GenerationFailed("The constraint and 'bad_words' together leave no token to write.")
        if not np.isfinite(logits[token_id]):
            raise NotANumber
        self._counts[token_id] += 1
        self._output_ids.append(token_id)
        finish = self._finish(token_id)
        if self._matcher and not finish:
            self._matcher.consume_token(token_id)
        listed = self._sampling.logprob_token_ids
        logprobs = None if wanted is None else [logprob_of(token_id, unadjusted, wanted, listed)]
        return Event([token_id], finish, logprobs)

    def _finish(self, token_id: int) -> Finish | None:
        if token_id in self._stop_ids:
            return "stop"
        return "length" if len(self._output_ids) >= self._request.max_tokens else None

    def _constrain(self, matcher: LLMatcher, logits: Logits) -> None:
        allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8)[: len(logits)]
        # A matcher in error allows the end of the sequence, which would pass for a valid reply.
        if matcher.is_error():
            raise GenerationFailed("The constraint became too complex to follow. Simplify it.")
        logits[allowed == 0] = -np.inf

    def _adjust(self, logits: Logits) -> None:
        sampling = self._sampling
        if sampling.allowed_token_ids is not None:
            logits[~np.isin(np.arange(len(logits)), sampling.allowed_token_ids)] = -np.inf
        for *start, last in sampling.bad_word_ids:
            if not start or self._output_ids[-len(start) :] == start:
                logits[last] = -np.inf
        if sampling.logit_bias:
            logits[list(sampling.logit_bias)] += list(sampling.logit_bias.values())
        if len(self._output_ids) < sampling.min_tokens:
            held_back = logits[self._held_back_ids]
            logits[self._held_back_ids] = -np.inf
            if logits.max() == -np.inf:  # the grammar is complete, and outranks `min_tokens`
                logits[self._held_back_ids] = held_back
        made_ids = np.fromiter(self._counts, np.int64)
        if (penalty := sampling.repetition_penalty) != 1:
            seen = np.union1d(self._prompt_ids, made_ids)
            seen = seen[np.isfinite(logits[seen])]
            scores = logits[seen].astype(np.float64)
            logits[seen] = np.where(scores > 0, scores / penalty, scores * penalty).clip(-_LARGEST, _LARGEST)
        if sampling.frequency_penalty or sampling.presence_penalty:
            counts = np.fromiter(self._counts.values(), np.float32)
            logits[made_ids] -= sampling.frequency_penalty * counts + sampling.presence_penalty

    def _draw(self, logits: Logits) -> int:
        sampling = self._sampling
        if sampling.temperature < GREEDY_BELOW:
            return int(logits.argmax())
        weights = np.exp((logits - logits.max()) / np.float32(min(sampling.temperature, _LARGEST)))
        if sampling.min_p:
            weights[weights < sampling.min_p] = 0
        if 0 < sampling.top_k < len(weights):
            weights[weights < np.partition(weights, -sampling.top_k)[-sampling.top_k]] = 0
        if sampling.top_p < 1:
            ranked = np.sort(weights)[::-1]
            mass = ranked.cumsum(dtype=np.float64)
            weights[weights < ranked[min(mass.searchsorted(sampling.top_p * mass[-1]), len(mass) - 1)]] = 0
        # The noise depends only on the seed and the position, so a migrated request draws the same token.
        # Each token gets its own noise, so the small rounding differences between batches rarely matter.
        generator = np.random.default_rng(None if self._seed is None else [self._seed, len(self._output_ids)])
        noise = generator.standard_exponential(len(weights), np.float32)
        return int((weights / np.maximum(noise, 1e-20)).argmax())


def logprob_of(token_id: int, logits: Logits, alternatives: int, listed: Sequence[int] = ()) -> Logprob:
    if not np.isfinite(highest := logits.max()):
        raise NotANumber
    shifted = logits - highest
    logprobs = shifted - np.log(np.exp(shifted).sum())
    if listed:
        top = [(other, max(float(logprobs[other]), _LOWEST_LOGPROB)) for other in {token_id, *listed}]
    else:
        count = min(alternatives, len(logprobs))
        best = np.argpartition(-logprobs, count - 1)[:count].tolist() if count else []
        top = [(other, float(logprobs[other])) for other in best if logprobs[other] > -np.inf]
    top.sort(key=lambda pair: -pair[1])
    return Logprob(
        max(float(logprobs[token_id]), _LOWEST_LOGPROB), top, int((logits > logits[token_id]).sum()) + 1
    )
