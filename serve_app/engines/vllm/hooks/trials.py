"""A name can outlive its meaning. So before a replica is ready, each hook must show that it works.

Each trial has one right answer whatever the model, and takes a few steps.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from msgspec.structs import replace

from serve_app.core.engine import Engine
from serve_app.core.request import EmbedRequest, Request, Sampling
from serve_app.engines.vllm.hooks import Hooks
from serve_app.engines.vllm.hooks.steps import Steps

_ID = "trial"
_TIMEOUT_S = 600  # kernels compile on first use
_REPEATS = 32  # with the strongest penalty, they outweigh what any model prefers
_INSTALLED = {"vllm_steps", "vllm_grammars", "vllm_cpu_worker"}  # the others act only when called on


class Trials:
    def __init__(self, engine: Engine, llm: Any, steps: Steps | None, task: str) -> None:
        self._engine, self._llm, self._steps, self._task = engine, llm, steps, task
        # The special tokens are at either end of a vocabulary.
        self._a = llm.model_config.get_vocab_size() // 2
        self._b = self._a + 1
        self._a_then_b = f"start: <[{self._a}]> <[{self._b}]>"

    async def run(self, hooks: Hooks) -> bool:
        """Lose the hooks that fail. False if vLLM must be started again without one."""
        trials: dict[str, Callable[[], Awaitable[bool]]] = {
            "vllm_steps": self._reads_steps,
            "vllm_cpu_worker": self._seeds_by_position,
            "vllm_prefill_limit": self._survives_a_limit,
            "vllm_grammars": self._constrains,
            "vllm_resume_constraints": self._resumes_a_constraint,
            "vllm_resume_penalties": self._resumes_a_penalty,
            "vllm_bad_words": self._bans_words,
        }
        for name in ("vllm_adapters", "vllm_input_embeddings", "vllm_listed_logprobs"):
            if name in hooks.on:
                by_rank = await self._llm.collective_rpc("hook_misfit", args=(name,))
                if reason := next(filter(None, by_rank), None):
                    hooks.lose(name, reason)
        for name, trial in trials.items():
            if name in hooks.on and (fault := await _fault_of(trial)):
                hooks.lose(name, f"Its trial at the start {fault}")
                if name in _INSTALLED or self._llm.errored:
                    return False
        return True

    async def _reads_steps(self) -> bool:
        if not (self._steps and self._steps.reading):
            return False
        if self._task == "generate":
            return await self._reads_tokens()
        work = EmbedRequest(model="", id=_ID, prompt_ids=[self._a])
        return bool(
            await self._engine.embed(replace(work, method="score") if self._task == "rerank" else work)
        )

    async def _reads_tokens(self) -> bool:
        if self._llm.model_config.is_diffusion:
            return bool(await self._ids(1))
        sampling = Sampling(allowed_token_ids=(self._b,), logprobs=0)
        request = Request(model="", id=_ID, prompt_ids=[self._a], max_tokens=1, sampling=sampling)
        (event,) = [event async for event in self._engine.generate(request)]
        return event.token_ids == [self._b] and [bool(each.rank) for each in event.logprobs or ()] == [True]

    async def _seeds_by_position(self) -> bool:
        async def moves(seed: int) -> bool:
            allowed = tuple(range(self._a, self._a + 16))
            seeded: dict[str, Any] = {"temperature": 2.0, "seed": seed, "allowed_token_ids": allowed}
            whole = await self._ids(2, **seeded)
            return await self._ids(2, whole[:1], **seeded) == whole[1:]

        if self._task != "generate" or self._llm.vllm_config.speculative_config:
            return True
        return sum(await asyncio.gather(*map(moves, range(4)))) >= 2  # in 16 bits, rounding may turn one

    async def _survives_a_limit(self) -> bool:
        return len(await self._ids(1, step_tokens=1)) == 1

    async def _constrains(self) -> bool:
        return await self._ids(2, grammar=self._a_then_b) == [self._a, self._b]

    async def _resumes_a_constraint(self) -> bool:
        return await self._ids(2, [self._a], grammar=self._a_then_b) == [self._b]

    async def _resumes_a_penalty(self) -> bool:
        said = [self._a] * min(_REPEATS, self._llm.model_config.max_model_len - 2)
        replies = (
            self._ids(len(said) + 1, said, allowed_token_ids=(self._a, self._b), frequency_penalty=penalty)
            for penalty in (-2.0, 2.0)
        )
        return await asyncio.gather(*replies) == [[self._a], [self._b]]

    async def _bans_words(self) -> bool:
        pair = self._a, self._b
        replies = (self._ids(1, allowed_token_ids=pair, bad_word_ids=((banned,),)) for banned in pair)
        return await asyncio.gather(*replies) == [[self._b], [self._a]]

    async def _ids(
        self,
        max_tokens: int,
        delivered_ids: list[int] | None = None,
        *,
        grammar: str | None = None,
        step_tokens: int | None = None,
        **sampling: Any,
    ) -> list[int]:
        request = Request(
            model="",
            id=_ID,
            prompt_ids=[self._b + 1],
            max_tokens=max_tokens,
            sampling=Sampling(**{"temperature": 0, **sampling}),
            grammar=grammar,
            delivered_ids=delivered_ids or [],
            prefill_step_tokens=step_tokens,
        )
        return [token_id async for event in self._engine.generate(request) for token_id in event.token_ids]


async def _fault_of(trial: Callable[[], Awaitable[bool]]) -> str | None:
    try:
        async with asyncio.timeout(_TIMEOUT_S):
            return None if await trial() else "gave a wrong answer."
    except Exception as error:
        return f"failed with {error!r}."
