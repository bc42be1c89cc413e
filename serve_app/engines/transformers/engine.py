"""The `transformers` engine, as the event loop sees it."""

import asyncio
from collections.abc import AsyncGenerator
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from llguidance import LLMatcher

from serve_app.config.model import ModelSettings
from serve_app.core.engine import Cancel, Capacity, EngineStats, Listener, relay
from serve_app.core.errors import EngineDied, InvalidRequest, StartFailed
from serve_app.core.events import Result, Vector
from serve_app.core.request import Request, Work
from serve_app.engines.checks import check_request, check_task
from serve_app.engines.gpus import SimulatedMemory, changing_memory
from serve_app.engines.matchers import Matchers
from serve_app.engines.sleeping import SleepingEngine
from serve_app.engines.transformers.loop import EngineSubmission, StepLoop
from serve_app.engines.warmup import warm_up
from serve_app.models.failures import explaining_failure
from serve_app.models.files import read_json
from serve_app.models.hub import model_file, weights_bytes

if TYPE_CHECKING:
    from serve_app.engines.transformers.adapters import LoraWeights
    from serve_app.engines.transformers.loading import LoadedModel, Vocabulary
    from serve_app.engines.transformers.vision import ImageInputs

_WIDTHS = {"float32": 4, "bfloat16": 2, "float16": 2}


def check_memory(model: ModelSettings, memory_bytes: int) -> None:
    if not (path := model_file(model, "config.json")):
        return
    config, dtype = read_json(path), model.transformers.dtype
    stored_width = _WIDTHS.get(str(config.get("dtype") or config.get("torch_dtype")), 4)
    needed = weights_bytes(model) * _WIDTHS[dtype] / stored_width
    if needed > memory_bytes:
        halve = " bfloat16 halves that (--dtype, or transformers.dtype)." if dtype == "float32" else ""
        raise StartFailed(
            f"Out of memory: the weights of '{model.model}' take {needed / 2**30:.1f} GiB in {dtype}, and "
            f"this machine has {memory_bytes / 2**30:.1f} GiB.{halve} Choose a smaller model, or use a GPU."
        )


class TransformersEngine(SleepingEngine):
    """On a CPU the weights are in host memory already, so there a sleep always drops them."""

    _vocabulary: "Vocabulary"

    def __init__(self, model: ModelSettings) -> None:
        super().__init__(model)
        self._loaded: LoadedModel | None = None
        self._loop: StepLoop | None = None
        self._adapters: dict[str, LoraWeights] = {}
        self._device, self._simulated_memory = "cpu", SimulatedMemory()
        self._earlier_steps, self._closed = 0, False

    async def start(self) -> Capacity:
        try:
            with explaining_failure(self._model):
                self._loading = await asyncio.to_thread(import_module, f"{__package__}.loading")
                self._device = await asyncio.to_thread(self._loading.device_for, self._model)
                async with changing_memory(self.grant.gpus):
                    loaded = await self._load(None)
                    await warm_up(
                        self,
                        self._model,
                        loaded.capacity,
                        loaded.context_tokens,
                        constrained=self._vocabulary.grammar_tokenizer is not None,
                        on_gpu=self._device != "cpu",
                    )
        except BaseException:
            await self.close()
            raise
        return loaded.capacity

    def submit(self, work: Work, listener: Listener, /) -> Cancel:
        return relay(self._results(work), listener)

    def stats(self) -> EngineStats:
        if not ((loop := self._loop) and self._loaded):
            return EngineStats(steps=self._earlier_steps, alive=not self._closed)
        encoder = self._loaded.image_encoder
        steps = self._earlier_steps + loop.steps + (encoder.steps if encoder else 0)
        return EngineStats(steps=steps, kv_used_tokens=loop.batch.kv_used_tokens, alive=loop.alive)

    async def close(self) -> None:
        self._closed = True
        self._simulated_memory.free()
        if self._loop:
            await self._loop.close()

    @property
    def _holds_work(self) -> bool:
        return bool(self._loop and self._loop.holds_work)

    async def _load(self, vocabulary: "Vocabulary | None") -> "LoadedModel":
        if self._device == "cpu":
            self._simulated_memory.take(self.grant.gpus, self.grant.footprint.share)
        loaded: LoadedModel = await asyncio.to_thread(
            self._loading.load, self._model, self._device, vocabulary
        )
        self._loaded, self._vocabulary, self._loop = loaded, loaded.vocabulary, StepLoop(loaded.batch)
        return loaded

    async def _load_adapter(self, digest: str, folder: Path) -> None:
        assert self._loaded, "start() comes first"
        self._adapters[digest] = await asyncio.to_thread(self._loaded.read_adapter, folder)

    async def _unload_adapter(self, digest: str) -> None:
        del self._adapters[digest]

    async def _release(self, keep_weights: bool) -> None:
        self._adapters.clear()
        if self._loaded and keep_weights and self._device != "cpu":
            await asyncio.to_thread(self._loaded.move_to, "cpu")
        elif self._loop:
            self._earlier_steps, stopping = self.stats().steps, self._loop.close()
            self._loop = self._loaded = None
            await stopping
        await asyncio.to_thread(self._loading.free_memory)
        self._simulated_memory.free()

    async def _restore(self) -> None:
        with explaining_failure(self._model):
            if self._loaded:
                await asyncio.to_thread(self._loaded.move_to, self._device)
            else:
                await self._load(self._vocabulary)
        for digest, folder in self._adapter_folders.items():
            await self._load_adapter(digest, folder)

    async def _results(self, work: Work) -> AsyncGenerator[Result, None]:
        self._require_awake()
        if not ((loop := self._loop) and (loaded := self._loaded)):
            raise EngineDied("The engine has not started.")
        check_task(work, self._model)
        check_request(work, vocab_size=self._vocabulary.size, context_tokens=loaded.context_tokens)
        if isinstance(work, Request):
            adapter = self._adapters[work.adapter.digest] if work.adapter else None
            matcher = None if work.grammar is None else await asyncio.to_thread(self._compile, work.grammar)
            images = await self._encode_images(loaded, work) if work.images else None
            with loop.running(EngineSubmission(work, matcher, images, adapter)) as submission:
                while True:
                    yield await submission.next_result()
        elif work.method == "input_mean":
            yield Vector(await asyncio.to_thread(loaded.input_mean, work.prompt_ids))
        else:
            with loop.running(EngineSubmission(work)) as submission:
                yield Vector(await submission.next_result())

    async def _encode_images(self, loaded: "LoadedModel", request: Request) -> "ImageInputs":
        if loaded.image_encoder is None:
            raise InvalidRequest(f"The model '{self._model.name}' takes only text.", "messages")
        return await loaded.image_encoder.encode(request)

    @cached_property
    def _matchers(self) -> Matchers:
        if self._vocabulary.grammar_tokenizer is None:
            raise InvalidRequest(
                "Constraints need a fast tokenizer with an end token, and this model has none."
            )
        return Matchers(self._vocabulary.grammar_tokenizer)

    def _compile(self, grammar: str) -> LLMatcher:
        matcher = self._matchers.fresh(grammar)
        if matcher.is_error():
            raise InvalidRequest("The constraint does not compile for this model.")
        return matcher
