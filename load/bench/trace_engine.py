"""A replica's timing and prefix cache, cheap enough to replay an hour of long prompts."""

import asyncio
import math
from dataclasses import dataclass
from functools import partial

from load.bench.mooncake import BLOCK_TOKENS
from serve_app.core.engine import Cancel, Capacity, Engine, EngineStats, Listener
from serve_app.core.events import Event
from serve_app.core.request import Request
from serve_app.engines.simulated import cache as simulated_cache

_SCALE = BLOCK_TOKENS // simulated_cache.BLOCK_TOKENS


@dataclass(frozen=True)
class Gpu:
    capacity: Capacity
    prefill_tokens_per_s: float
    step_s: float = 0.02


class BlockCache:
    """The simulated engine's cache, with blocks as large as the trace's."""

    def __init__(self, kv_tokens: int) -> None:
        self._cache = simulated_cache.SimulatedCache(kv_tokens // _SCALE)

    @property
    def used_tokens(self) -> int:
        return self._cache.used_tokens * _SCALE

    def hold(self, blocks: list[int], private_tokens: int = 0) -> int:
        """Returns the tokens that were cached."""
        self._cache.private_tokens += private_tokens // _SCALE
        return self._cache.hold(blocks) * _SCALE

    def release(self, blocks: list[int], private_tokens: int = 0) -> None:
        self._cache.private_tokens -= private_tokens // _SCALE
        self._cache.release(blocks, blocks)


def whole_blocks(prompt_ids: list[int]) -> list[int]:
    return prompt_ids[BLOCK_TOKENS - 1 :: BLOCK_TOKENS]


@dataclass(eq=False)
class _Sequence:
    listener: Listener
    blocks: list[int]
    private_tokens: int
    reply_tokens: int
    prefill_left: int = 0
    cached_tokens: int = 0
    last_step: int = 0


class TraceEngine:
    """Prompts are computed in order, a chunk a step, and a step gives each other request a token.

    It tells only of a reply's first token and of its end, and skips over the steps between.
    """

    grant = Engine.grant

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._cache = gpu, BlockCache(gpu.capacity.kv_tokens)
        self._loop = asyncio.get_running_loop()
        self._prefilling: list[_Sequence] = []
        self._decoding: list[_Sequence] = []
        self._steps = self._skipped = 0
        self._timer: asyncio.TimerHandle | None = None

    def submit(self, work: Request, listener: Listener) -> Cancel:
        blocks, tokens = whole_blocks(work.prompt_ids), len(work.prompt_ids)
        # A reply's KV cache is taken at its mean size.
        sequence = _Sequence(listener, blocks, tokens % BLOCK_TOKENS + work.max_tokens // 2, work.max_tokens)
        sequence.cached_tokens = self._cache.hold(blocks, sequence.private_tokens)
        sequence.prefill_left = max(tokens - sequence.cached_tokens, 1)
        self._prefilling.append(sequence)
        if self._timer is None:
            self._plan()
        elif self._skipped:  # the step that is under way ends, and no more are skipped
            self._timer.cancel()
            spared = min(int((self._timer.when() - self._loop.time()) / self._gpu.step_s), self._skipped)
            due_s = self._timer.when() - spared * self._gpu.step_s
            self._timer = self._loop.call_at(due_s, self._step, self._skipped - spared + 1)
            self._skipped = 0
        return lambda: None

    def can_resume(self, work: Request) -> bool:
        return False  # it cannot cancel

    def stats(self) -> EngineStats:
        # Skipped steps are progress too.
        steps = self._steps + self._skipped
        if self._skipped and self._timer:
            steps -= math.floor((self._timer.when() - self._loop.time()) / self._gpu.step_s)
        return EngineStats(steps=steps, kv_used_tokens=self._cache.used_tokens)

    def _plan(self) -> None:
        self._timer, self._skipped, computed = None, 0, 0
        if self._prefilling:
            for sequence in self._prefilling:
                taken = min(sequence.prefill_left, self._gpu.capacity.prefill_tokens - computed)
                sequence.prefill_left -= taken
                computed += taken
        elif self._decoding:
            self._skipped = min(each.last_step for each in self._decoding) - self._steps - 1
        else:
            return
        took_s = (1 + self._skipped) * self._gpu.step_s + computed / self._gpu.prefill_tokens_per_s
        self._timer = self._loop.call_later(took_s, partial(self._step, 1 + self._skipped))

    def _step(self, steps: int) -> None:
        self._steps += steps
        self._skipped = 0
        while self._prefilling and not self._prefilling[0].prefill_left:
            self._decoding.append(sequence := self._prefilling.pop(0))
            sequence.last_step = self._steps + sequence.reply_tokens - 1
            sequence.listener.take(Event([0], cached_tokens=sequence.cached_tokens))
        for sequence in [each for each in self._decoding if each.last_step <= self._steps]:
            self._decoding.remove(sequence)
            self._cache.release(sequence.blocks, sequence.private_tokens)
            sequence.listener.take(Event([-1] * (sequence.reply_tokens - 1), "length"))
        self._plan()
