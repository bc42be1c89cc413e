"""Work that an engine does before it reports ready.

Kernels compile, or fail, on first use. That must not happen to a client's request.
"""

import asyncio
from contextlib import suppress

from llguidance import LLMatcher
from msgspec.structs import replace

from serve_app.config.model import ModelSettings
from serve_app.core.engine import Capacity, Engine
from serve_app.core.errors import InvalidRequest
from serve_app.core.request import EmbedRequest, Request, Sampling

_ID = "warm-up"
_REPLY_TOKENS = 3
_MOST_REQUESTS = 16
# A CPU compiles nothing for a longer prompt or a larger batch, and is slow at both.
_CPU_PROMPT_TOKENS = 32
_CPU_REQUESTS = 4


async def warm_up(
    engine: Engine,
    model: ModelSettings,
    capacity: Capacity,
    context_tokens: int,
    *,
    constrained: bool,
    on_gpu: bool,
) -> None:
    """Run a long prompt, then a batch of greedy, penalised, seeded and constrained requests."""
    # One token more than a step takes, so that the prompt is also cut into chunks.
    long_tokens = capacity.prefill_tokens + 1 if on_gpu else _CPU_PROMPT_TOKENS
    long_prompt = _prompt(min(long_tokens, context_tokens - _REPLY_TOKENS))
    batch_size = min(capacity.slots, _MOST_REQUESTS) if on_gpu else _CPU_REQUESTS

    async def embed(prompt_ids: list[int]) -> None:
        request = EmbedRequest(model=model.name, id=_ID, prompt_ids=prompt_ids)
        await engine.embed(replace(request, method="score") if model.task == "rerank" else request)

    async def generate(prompt_ids: list[int], sampling: Sampling, grammar: str | None) -> None:
        request = Request(
            model=model.name,
            id=_ID,
            prompt_ids=prompt_ids,
            max_tokens=_REPLY_TOKENS,
            sampling=sampling,
            grammar=grammar,
        )
        async for _ in engine.generate(request):
            pass

    async def generate_unless_refused(sampling: Sampling, grammar: str | None) -> None:
        # Such as min_p beside speculative decoding. A client who asks for it is refused likewise.
        with suppress(InvalidRequest):
            await generate(long_prompt[:4], sampling, grammar)

    if model.task == "transcribe":  # each request runs the whole encoder, however short its sound
        usual = Sampling(temperature=0, logit_bias={1: -1.0}, logprobs=0, prompt_logprobs=0)
        await generate(long_prompt, usual, None)
        batch = [Sampling(temperature=0.5), Sampling(allowed_token_ids=(10, 11)), *[usual] * batch_size]
        await asyncio.gather(*(generate(long_prompt[:4], it, None) for it in batch[: None if on_gpu else 2]))
        return
    if not model.generates:
        await embed(long_prompt)
        await asyncio.gather(*(embed(long_prompt[: 2 + index]) for index in range(batch_size)))
        return
    penalised = Sampling(presence_penalty=0.1, frequency_penalty=0.1, repetition_penalty=1.1, top_p=0.9)
    kinds = [
        (Sampling(temperature=0, logprobs=1, prompt_logprobs=1), None),
        (penalised, None),
        (Sampling(seed=0, top_k=8, min_tokens=1), None),
        (Sampling(min_p=0.01, logit_bias={1: 1.0}), None),
        (Sampling(), LLMatcher.grammar_from_regex("[a-z]{8}") if constrained else None),
    ]
    await generate(long_prompt, Sampling(), None)
    mixed = (kinds[index % len(kinds)] for index in range(max(batch_size, len(kinds))))
    await asyncio.gather(*(generate_unless_refused(*kind) for kind in mixed))


def _prompt(tokens: int) -> list[int]:
    # Every vocabulary has these ids.
    return [10 + index % 89 for index in range(max(tokens, 1))]
