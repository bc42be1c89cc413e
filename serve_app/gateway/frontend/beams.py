"""Beam search, on any engine. It finds what vLLM's finds.

Each step of each beam is a request for one token, which continues the beam as a migration would. The
replica's prefix cache holds the rest, and a lost replica costs the search one step.
"""

import heapq
from collections.abc import Collection
from dataclasses import dataclass

from msgspec.structs import replace

from serve_app.core.backend import Generate
from serve_app.core.errors import GenerationFailed
from serve_app.core.events import Event, Logprob
from serve_app.core.request import Request, Sampling
from serve_app.gateway.frontend.merging import together


@dataclass(frozen=True, slots=True)
class _Beam:
    logprob: float  # of all its tokens
    ids: list[int]
    entries: list[Logprob]


async def beam_search(
    generate: Generate, request: Request, *, width: int, length_penalty: float, eos_ids: Collection[int]
) -> list[Event]:
    """The best `width` replies, best first, each as one event."""
    sampling, shown = request.sampling, request.sampling.logprobs
    enders = {*sampling.stop_token_ids, *(() if sampling.ignore_eos else eos_ids)}
    request = replace(request, sampling=Sampling(temperature=0, logprobs=max(2 * width, shown or 0)))

    def score(beam: _Beam, tokens: int | None = None) -> float:
        tokens = len(beam.ids) - (beam.ids[-1] in enders) if tokens is None else tokens
        return float(beam.logprob / (len(request.prompt_ids) + tokens) ** length_penalty)

    live, ended, cached_tokens = [_Beam(0.0, [], [])], list[_Beam](), 0
    for made in range(1, request.max_tokens + 1):
        steps = await together(
            _step(generate, replace(request, delivered_ids=beam.ids.copy(), max_tokens=made)) for beam in live
        )
        cached_tokens = cached_tokens or steps[0][1]
        grown = [
            _Beam(
                beam.logprob + value,
                [*beam.ids, token_id],
                [*beam.entries, Logprob(value, top[: shown or 0])],
            )
            for beam, (top, _) in zip(live, steps, strict=True)
            for token_id, value in top[: 2 * width]
        ]
        ended = heapq.nlargest(width, ended + [beam for beam in grown if beam.ids[-1] in enders], key=score)
        going = [beam for beam in grown if beam.ids[-1] not in enders]
        live = heapq.nlargest(width, going, key=lambda beam: beam.logprob)
        # A beam only grows less likely, so its length alone can still raise its score.
        hopes = [score(beam, tokens) for beam in live[:1] for tokens in (made, request.max_tokens)]
        if not live or (len(ended) == width and max(hopes) < score(ended[-1])):
            break
    return [
        Event(
            beam.ids,
            "stop" if beam.ids[-1] in enders else "length",
            None if shown is None else beam.entries,
            cached_tokens=cached_tokens,
        )
        for beam in heapq.nlargest(width, ended + live, key=score)
    ]


async def _step(generate: Generate, request: Request) -> tuple[list[tuple[int, float]], int]:
    """The likeliest next tokens, and how much of the prompt was cached."""
    scored: list[Event] = []

    def take(event: Event) -> bool:
        scored.extend([event] if event.logprobs else [])
        return bool(scored)

    await generate(request, take)
    if not (scored and scored[0].logprobs):
        raise GenerationFailed("A step of the beam search gave no token.")
    return scored[0].logprobs[0].top, scored[0].cached_tokens
