"""The `transformers` engine, as the event loop sees it."""

import asyncio
from collections.abc import AsyncGenerator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from llguidance import LLMatcher

from serve_app.config.model import ModelSettings
from serve_app.core.engine import Cancel, Capacity, Engine, EngineStats, Listener, relay
from serve_app.core.errors import InvalidRequest, StartFailed
from serve_app.core.events import Result, Vector
from serve_app.core.request import Request, Work
from serve_app.engines.checks import check_request, check_task
from serve_app.engines.matchers import Matchers
from serve_app.engines.transformers.loop import EngineSubmission, StepLoop
from serve_app.engines.warmup import warm_up
from serve_app.models.failures import explaining_failure
from serve_app.models.files import read_json
from serve_app.models.hub import model_file, weights_bytes

if TYPE_CHECKING:
    from serve_app.engines.transformers.adapters import LoraWeights
    from serve_app.engines.transformers.loading import LoadedModel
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


class TransformersEngine(Engine):
    _loaded: "LoadedModel"

    def __init__(self, model: ModelSettings) -> None:
        self._model = model
        self._loop: StepLoop | None = None
        self._adapters: dict[str, LoraWeights] = {}

    async def start(self) -> Capacity:
        try:
            with explaining_failure(self._model):
                self._loaded = loaded = await asyncio.to_thread(self._load)
                self._loop = StepLoop(loaded.batch)
                constrained = loaded.grammar_tokenizer is not None
                await warm_up(
                    self, self._model, loaded.capacity, loaded.context_tokens, constrained=constrained
                )
        except BaseException:
            await self.close()
            raise
        return loaded.capacity

    def submit(self, work: Work, listener: Listener, /) -> Cancel:
        return relay(self._results(work), listener)

    async def load_adapter(self, digest: str, folder: Path, /) -> None:
        self._adapters[digest] = await asyncio.to_thread(self._loaded.read_adapter, folder)

    async def unload_adapter(self, digest: str, /) -> None:
        del self._adapters[digest]

    def stats(self) -> EngineStats:
        if (loop := self._loop) is None:
            return EngineStats()
        encoder = self._loaded.image_encoder
        steps = loop.steps + (encoder.steps if encoder else 0)
        return EngineStats(steps=steps, kv_used_tokens=loop.batch.kv_used_tokens, alive=loop.alive)

    async def close(self) -> None:
        if self._loop:
            await self._loop.close()

    async def _results(self, work: Work) -> AsyncGenerator[Result, None]:
        assert self._loop, "start() comes first"
        loaded = self._loaded
        check_task(work, self._model)
        check_request(work, vocab_size=len(loaded.input_embeddings), context_tokens=loaded.context_tokens)
        if isinstance(work, Request):
            adapter = self._adapters[work.adapter.digest] if work.adapter else None
            matcher = None if work.grammar is None else await asyncio.to_thread(self._compile, work.grammar)
            images = await self._encode_images(work) if work.images else None
            with self._loop.running(EngineSubmission(work, matcher, images, adapter)) as submission:
                while True:
                    yield await submission.next_result()
        elif work.method == "input_mean":
            yield Vector(await asyncio.to_thread(loaded.input_mean, work.prompt_ids))
        else:
            with self._loop.running(EngineSubmission(work)) as submission:
                yield Vector(await submission.next_result())

    async def _encode_images(self, request: Request) -> "ImageInputs":
        if self._loaded.image_encoder is None:
            raise InvalidRequest(f"The model '{self._model.name}' takes only text.", "messages")
        return await self._loaded.image_encoder.encode(request)

    def _load(self) -> "LoadedModel":
        from serve_app.engines.transformers.loading import load

        return load(self._model)

    @cached_property
    def _matchers(self) -> Matchers:
        if self._loaded.grammar_tokenizer is None:
            raise InvalidRequest(
                "Constraints need a fast tokenizer with an end token, and this model has none."
            )
        return Matchers(self._loaded.grammar_tokenizer)

    def _compile(self, grammar: str) -> LLMatcher:
        matcher = self._matchers.fresh(grammar)
        if matcher.is_error():
            raise InvalidRequest("The constraint does not compile for this model.")
        return matcher
