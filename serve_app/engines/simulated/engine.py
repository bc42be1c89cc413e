"""An engine with no weights, that takes as long and fills up as its settings say."""

import asyncio
import math
from collections import deque
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from serve_app.config.model import ModelSettings
from serve_app.core.engine import Cancel, Capacity, Engine, EngineStats, Listener
from serve_app.core.errors import EngineDied, ForebayError, StartFailed
from serve_app.core.events import Vector
from serve_app.core.request import EmbedRequest, Request, Work
from serve_app.core.simulated import CONTEXT_TOKENS
from serve_app.engines.block_folder import BlockNames
from serve_app.engines.checks import ASLEEP, BUSY, check_request, check_task
from serve_app.engines.gpus import SimulatedMemory
from serve_app.engines.simulated.cache import BLOCK_TOKENS, SimulatedCache, block_keys
from serve_app.engines.simulated.tier import Tier, tier_of
from serve_app.engines.simulated.writer import BUILT_IN, BUILT_IN_SPEECH, SimulatedReply, load_vocabulary

_EMBEDDING_SIZE = 32
_TOKEN_BYTES = 2**17  # of KV cache, as for Llama 3 8B


class _SimulatedSequence:
    def __init__(
        self, request: Request, reply: SimulatedReply, listener: Listener, prefix_cache: bool
    ) -> None:
        self.prompt_ids = request.prefix_ids
        self.salt, self.step_tokens = request.cache_salt, request.prefill_step_tokens
        self.reply, self.listener = reply, listener
        self.keys = block_keys(self.prompt_ids + request.delivered_ids, self.salt) if prefix_cache else []
        self.input_tokens = len(request.prompt_ids) + len(request.delivered_ids)
        self.private_tokens = self.input_tokens - BLOCK_TOKENS * len(self.keys)
        self.prefill_left = self.cached_tokens = self.kept_blocks = 0
        self.embeds = False
        self.names: BlockNames | None = None  # once the tier has been asked for its blocks


class SimulatedEngine(Engine):
    def __init__(self, model: ModelSettings) -> None:
        self._model = model
        self._settings = settings = model.simulated
        hears = model.task == "transcribe"
        caches = settings.prefix_cache and not hears
        self._capacity = Capacity(model.slots or 16, settings.kv_tokens, model.prefill_tokens or 2048, caches)
        self._tier_tokens = model.tier_bytes // _TOKEN_BYTES
        size = {"shared_tokens" if model.shared_cache else "host_tokens": self._tier_tokens}
        self._capacity, self._tier = replace(self._capacity, **size), tier_of(model, self._tier_tokens)
        self._vocabulary = BUILT_IN_SPEECH if hears else BUILT_IN
        self._cache = SimulatedCache(settings.kv_tokens)
        self._waiting: deque[_SimulatedSequence] = deque()
        self._running: dict[_SimulatedSequence, None] = {}
        self._stepper: asyncio.Task[None] | None = None
        self._memory = SimulatedMemory()
        self._alive, self._asleep = True, False
        self._steps = self._queried_tokens = self._hit_tokens = self._loaded_tokens = 0

    async def start(self) -> Capacity:
        await self._load(self._settings.startup_s, self._settings.start_error)
        if self._tier:
            await self._tier.check()
        if self._model.tokenizer:
            self._vocabulary = await asyncio.to_thread(load_vocabulary, self._model)
        await self.embed(EmbedRequest(model="", id="warm-up", prompt_ids=[0], method="input_mean"))
        return self._capacity

    async def follow(self) -> None:
        await self._load(self._settings.startup_s, self._settings.start_error)
        await asyncio.Event().wait()

    def submit(self, work: Work, listener: Listener, /) -> Cancel:
        if not self._alive:
            raise EngineDied("The simulated engine is closed.")
        if self._asleep:
            raise EngineDied(ASLEEP)
        check_task(work, self._model)
        context_tokens = self._model.context_tokens or CONTEXT_TOKENS
        check_request(work, vocab_size=self._vocabulary.size, context_tokens=context_tokens)
        request = work if isinstance(work, Request) else _prefill_of(work)
        reply = SimulatedReply(request, self._settings.reply_tokens, self._vocabulary)
        sequence = _SimulatedSequence(request, reply, listener, self._capacity.prefix_cache)
        sequence.embeds = request is not work
        self._waiting.append(sequence)
        if self._stepper is None or self._stepper.done():
            self._stepper = asyncio.create_task(self._step_while_busy())
        return partial(self._retire, sequence)

    async def sleep(self, *, keep_weights: bool) -> None:
        if self._running or self._waiting:
            raise EngineDied(BUSY)
        if not self._asleep:
            self._asleep, self._cache = True, SimulatedCache(self._settings.kv_tokens)
            self._tier = tier_of(self._model, self._tier_tokens)
            await asyncio.sleep(self._settings.sleep_s)
            self._memory.free()

    async def wake(self) -> None:
        if self._asleep:
            await self._load(self._settings.wake_s, self._settings.wake_error)
            self._asleep = False

    async def load_adapter(self, digest: str, folder: Path, /) -> None:
        await asyncio.sleep(self._settings.adapter_load_ms / 1000)

    def stats(self) -> EngineStats:
        return EngineStats(
            steps=self._steps,
            kv_used_tokens=min(self._cache.used_tokens, self._cache.size_tokens),
            prefix_queried_tokens=self._queried_tokens,
            prefix_hit_tokens=self._hit_tokens,
            loaded_tokens=self._loaded_tokens,
            alive=self._alive,
        )

    async def close(self) -> None:
        self._alive = False
        self._memory.free()
        if self._stepper is not None:
            self._stepper.cancel()
        for sequence in (*self._waiting, *self._running):
            self._retire(sequence)
            sequence.listener.fail(EngineDied("The simulated engine is closed."))

    async def _load(self, takes_s: float, error: str | None) -> None:
        try:
            self._memory.take(self.grant.gpus, self._settings.gpu_share)
            await asyncio.sleep(takes_s)
            if error:
                raise StartFailed(error)
        except BaseException:
            self._memory.free()
            raise

    async def _step_while_busy(self) -> None:
        loop, settings = asyncio.get_running_loop(), self._settings
        due = loop.time()
        while self._running or self._waiting:
            self._admit()
            step_ms = (
                settings.step_ms
                + settings.load_ms_per_token * (await self._load_prompts(self._tier) if self._tier else 0)
                + settings.step_ms_per_request * len(self._running)
                + settings.prefill_ms_per_token * self._prefill()
            )
            batch = [sequence for sequence in self._running if not sequence.prefill_left]
            # A GPU steps on while its host is busy, but a late step is not made up for.
            due = max(due + step_ms / 1000, loop.time())
            await asyncio.sleep(due - loop.time())
            self._steps += 1
            for sequence in batch:
                if sequence in self._running:
                    self._decode(sequence)
            if self._tier:
                await self._keep_blocks(self._tier, batch)

    async def _load_prompts(self, tier: Tier) -> int:
        before = self._loaded_tokens
        for sequence in [each for each in self._running if each.names is None]:
            sequence.names = BlockNames(BLOCK_TOKENS, (self._model.fingerprint, sequence.salt))
            sequence.names.follow(sequence.prompt_ids + sequence.reply.output_ids)
            if (tokens := BLOCK_TOKENS * await tier.count(sequence.names) - sequence.cached_tokens) > 0:
                sequence.cached_tokens += tokens
                sequence.prefill_left -= tokens
                self._loaded_tokens += tokens
        return self._loaded_tokens - before

    async def _keep_blocks(self, tier: Tier, batch: list[_SimulatedSequence]) -> None:
        for sequence in batch:
            tokens = len(sequence.prompt_ids) + len(sequence.reply.output_ids)
            if sequence.names is not None and tokens // BLOCK_TOKENS > sequence.kept_blocks:
                sequence.names.follow(sequence.prompt_ids + sequence.reply.output_ids)
                await tier.keep(sequence.names, sequence.kept_blocks)
                sequence.kept_blocks = len(sequence.names)

    def _admit(self) -> None:
        cache = self._cache
        while self._waiting and len(self._running) < self._capacity.slots:
            sequence = self._waiting[0]
            wanted_tokens = sequence.private_tokens + cache.unheld_tokens(sequence.keys)
            if self._running and cache.used_tokens + wanted_tokens > cache.size_tokens:
                return
            self._running[self._waiting.popleft()] = None
            cache.private_tokens += sequence.private_tokens
            sequence.cached_tokens = cache.hold(sequence.keys)
            sequence.prefill_left = sequence.input_tokens - sequence.cached_tokens
            self._queried_tokens += sequence.input_tokens
            self._hit_tokens += sequence.cached_tokens

    def _prefill(self) -> int:
        pending = [each for each in self._running if each.prefill_left]
        most = self._capacity.prefill_tokens
        budget = left = min(max((each.step_tokens or most for each in pending), default=0), most)
        for sequence in pending:
            taken = min(left, sequence.prefill_left)
            sequence.prefill_left -= taken
            left -= taken
        return budget - left

    def _decode(self, sequence: _SimulatedSequence) -> None:
        sequence.private_tokens += 1
        self._cache.private_tokens += 1
        try:
            event = sequence.reply.next_event()
        except ForebayError as error:
            self._retire(sequence)
            sequence.listener.fail(error)
            return
        if len(sequence.reply.output_ids) == 1:
            event.cached_tokens = sequence.cached_tokens
        if event.finish:
            self._retire(sequence)
        sequence.listener.take(_embedding_of(sequence.prompt_ids) if sequence.embeds else event)

    def _retire(self, sequence: _SimulatedSequence) -> None:
        if sequence in self._running:
            del self._running[sequence]
            self._cache.private_tokens -= sequence.private_tokens
            whole = sequence.prompt_ids + sequence.reply.output_ids
            computed = whole[: len(whole) - sequence.prefill_left] if self._capacity.prefix_cache else []
            self._cache.release(sequence.keys, block_keys(computed, sequence.salt))
        elif sequence in self._waiting:
            self._waiting.remove(sequence)


def _prefill_of(work: EmbedRequest) -> Request:
    return Request(
        model=work.model, id=work.id, prompt_ids=work.prompt_ids, cache_salt=work.cache_salt, max_tokens=1
    )


def _embedding_of(ids: list[int]) -> Vector:
    axes = range(1, _EMBEDDING_SIZE + 1)
    return Vector([sum(math.sin(id * axis) for id in ids) / len(ids) for axis in axes])
