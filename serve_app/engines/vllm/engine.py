"""The `vllm` engine: vLLM's `AsyncLLM`, in token ids only."""

import asyncio
import gc
from collections.abc import AsyncGenerator, Awaitable, Iterator
from contextlib import contextmanager
from importlib import import_module
from inspect import signature
from itertools import count
from pathlib import Path
from secrets import token_hex
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from serve_app.config.model import ModelSettings
from serve_app.core.engine import Cancel, Capacity, EngineStats, Listener, relay
from serve_app.core.errors import (
    AdapterRefused,
    EngineDied,
    ForebayError,
    InvalidRequest,
    StartFailed,
    TransientFailure,
)
from serve_app.core.events import Result, Vector
from serve_app.core.request import EmbedRequest, Request, Work
from serve_app.engines.block_folder import BlockFolder
from serve_app.engines.checks import check_request, check_task
from serve_app.engines.gpus import changing_memory
from serve_app.engines.sleeping import SleepingEngine
from serve_app.engines.vllm.adapters import VllmAdapters
from serve_app.engines.vllm.capacity import capacity_of
from serve_app.engines.vllm.environment import listen_on
from serve_app.engines.vllm.failures import naming_remedy
from serve_app.engines.vllm.hooks import Hooks
from serve_app.engines.vllm.hooks.audio import audio_prompt
from serve_app.engines.vllm.hooks.head_start import start_fork_server
from serve_app.engines.vllm.hooks.steps import Steps
from serve_app.engines.vllm.hooks.trials import Trials
from serve_app.engines.vllm.outputs import DIED
from serve_app.engines.vllm.read_ahead import download, read_ahead
from serve_app.engines.vllm.tiers import (
    check_layers,
    connector_of,
    salt_for,
    token_bytes,
    try_shared_cache,
    version_of,
    weights_digest,
)
from serve_app.engines.warmup import warm_up
from serve_app.models.failures import explaining_failure

if TYPE_CHECKING:
    from serve_app.engines.vllm.loading import Started


class VllmEngine(SleepingEngine):
    """vLLM is imported inside the methods: `start` does it first, in a thread."""

    vllm: "Started"
    _vocab_size: int

    def __init__(self, model: ModelSettings) -> None:
        super().__init__(model)
        self.llm: Any = None
        self.hooks = Hooks()
        self._capacity = Capacity(slots=0, kv_tokens=0, prefill_tokens=0)
        self._closed = False
        self._adapters = VllmAdapters()
        self._steps: Steps | None = None
        self._numbers = count()
        self._open: set[str] = set()  # the ids of what runs through `AsyncLLM`
        self._checksums: list[int] = []  # of each rank's weights, from the first time that they were dropped
        # With a connector, it is part of every salt. The warm-up has its own, so that it loads nothing.
        self._version = token_hex() if connector_of(model) else None

    async def start(self) -> Capacity:
        if folder := self._model.shared_cache:
            await asyncio.to_thread(BlockFolder(folder, self._model.tier_bytes).check)
        read_ahead(self._model)
        weights = self._version and asyncio.create_task(asyncio.to_thread(weights_digest, self._model))
        # With no size for its cache, vLLM counts every change in the GPU's free memory as its own.
        measures = not self.grant.footprint.kv_bytes
        try:
            with explaining_failure(self._model), naming_remedy(self._model):
                async with changing_memory(self.grant.gpus, alone=measures):
                    while not await self._start_with_hooks():  # each turn has one hook fewer
                        if self.grant.span:  # the other nodes would not start again
                            name, reason = list(self.hooks.lost.items())[-1]
                            raise StartFailed(f"A replica across nodes needs the hook {name}. {reason}")
                        await self._stop()
                config, groups = self.llm.vllm_config, await self.vllm.cache_groups(self.hooks)
                check_layers(self._model, config, groups)
                self._capacity = capacity_of(config, groups)
                context_tokens, on_gpu = self.llm.model_config.max_model_len, bool(self._model.gpus)
                await warm_up(
                    self, self._model, self._capacity, context_tokens, constrained=True, on_gpu=on_gpu
                )
                if weights:
                    await self._join_tier(weights)
        except BaseException:
            await self.close()
            raise
        gc.freeze()  # to walk all that vLLM has imported would stop every stream for about a second
        return self._capacity

    async def fetch(self) -> None:
        await asyncio.to_thread(download, self._model)

    async def follow(self) -> None:
        def run() -> None:
            self._prepare()
            import_module(f"{__package__}.hooks.follower").follow(self._model, self.grant)

        with explaining_failure(self._model), naming_remedy(self._model):
            await asyncio.to_thread(run)

    def submit(self, work: Work, listener: Listener, /) -> Cancel:
        from serve_app.engines.vllm.translate import prompt_of

        if not self._alive:
            raise EngineDied(DIED)
        self._require_awake()
        check_task(work, self._model)
        check_request(work, vocab_size=self._vocab_size, context_tokens=self.llm.model_config.max_model_len)
        if isinstance(work, EmbedRequest) and work.method == "input_mean":
            self.hooks.require("vllm_input_embeddings", "input")
            return relay(self._input_mean(work), listener)
        if self._version:
            work = replace(work, cache_salt=salt_for(self._version, work.cache_salt))
        with self._in_our_terms():
            params = self._params(work)
            if self._steps and not work.images:
                return self._steps.add(
                    work, listener, prompt_of(work), params, self._adapters.request_for(work)
                )
            return relay(self._results(work, params), listener)

    def can_resume(self, work: Work, /) -> bool:
        from serve_app.engines.vllm.translate import resume_hooks

        return isinstance(work, EmbedRequest) or all(name in self.hooks.on for name, *_ in resume_hooks(work))

    def stats(self) -> EngineStats:
        if self.llm is None:
            return EngineStats(alive=not self._closed)
        progress = self.vllm.progress
        return EngineStats(
            steps=progress.steps,
            kv_used_tokens=round(progress.kv_share * self._capacity.kv_tokens),
            prefix_queried_tokens=progress.prefix_queried_tokens,
            prefix_hit_tokens=progress.prefix_hit_tokens,
            loaded_tokens=progress.loaded_tokens,
            preemptions=progress.preemptions,
            draft_tokens=progress.draft_tokens,
            accepted_draft_tokens=progress.accepted_draft_tokens,
            alive=self._alive,
        )

    async def close(self) -> None:
        self._closed = True
        await self._stop()

    @property
    def _alive(self) -> bool:
        return not (self._closed or self.llm is None or self.llm.errored or self.vllm.progress.stopped)

    @property
    def _holds_work(self) -> bool:
        return bool(self._open or (self._steps and self._steps.holds_work))

    async def _load_adapter(self, digest: str, folder: Path) -> None:
        for name in ("vllm_adapters", "vllm_cpu_worker"):
            if reason := self.hooks.lost.get(name):
                raise AdapterRefused(f"this replica refuses all adapters. {reason}")
        with self._in_our_terms():
            await self._adapters.load(self.llm, digest, folder)

    async def _unload_adapter(self, digest: str) -> None:
        with self._in_our_terms():
            await self._adapters.unload(self.llm, digest)

    async def _release(self, keep_weights: bool) -> None:
        """vLLM empties its prefix, encoder and image caches as it falls asleep."""
        if self._model.gpus and not self.llm.model_config.enable_sleep_mode:
            raise EngineDied("vLLM was started without its sleep mode.")
        if self._kept_weights:
            raise EngineDied("vLLM cannot drop its weights while it sleeps.")
        if not keep_weights:
            if reason := self.hooks.lost.get("vllm_reload"):
                raise EngineDied(f"vLLM could not load its weights again. {reason}")
            self._checksums = self._checksums or await self.llm.collective_rpc("weights_checksum")
        options: dict[str, Any] = {}
        if (
            self._model.vllm.get("kv_transfer_config")
            and "reset_connector" in signature(self.llm.sleep).parameters
        ):
            options["reset_connector"] = False  # or it could empty a store that other replicas use
        await self.llm.sleep(level=1 if keep_weights else 2, **options)

    async def _restore(self) -> None:
        if self._kept_weights:
            await self.llm.wake_up()
            return
        # The cache comes last, so that loading and quantising have its memory to work in.
        await self.llm.wake_up(["weights"])
        await self.llm.collective_rpc("reload_weights")
        # vLLM only logs a weight that it did not load, and no one prompt reaches every expert or encoder.
        if await self.llm.collective_rpc("weights_checksum") != self._checksums:
            raise EngineDied(f"The weights of '{self._model.name}' differ from those that it had before.")
        await self._adapters.reload(self.llm)
        await self.llm.wake_up()

    async def _join_tier(self, weights: Awaitable[str]) -> None:
        model, config = self._model, self.llm.vllm_config
        if model.shared_cache:
            await try_shared_cache(self, self.llm)
        self._version = version_of(model, config, await weights)
        tokens = model.tier_bytes // (token_bytes(config) * config.parallel_config.world_size)
        size = {"shared_tokens" if model.shared_cache else "host_tokens": tokens}
        self._capacity = replace(self._capacity, **size)

    async def _start_with_hooks(self) -> bool:
        await asyncio.to_thread(self._load)
        if "vllm_steps" in self.hooks.on:
            self._steps = Steps(self.llm, await self.llm.get_supported_tasks(), self.vllm.progress)
        # If vLLM cannot serve at all, no hook is to blame.
        work: Work = Request(model="", id="warm-up", prompt_ids=[10], max_tokens=1)
        if not self._model.generates:
            method: Any = "score" if self._model.task == "rerank" else "pooled"
            work = EmbedRequest(model="", id=work.id, prompt_ids=[10], method=method)
        async for _ in self._results(work, self._params(work)):
            pass
        return await Trials(self, self.llm, self._steps, self._model.task).run(self.hooks)

    def _prepare(self) -> None:
        start_fork_server(self._model)
        if span := self.grant.span:
            listen_on(span.address)

    def _load(self) -> None:
        self._prepare()
        from serve_app.engines.vllm import loading, translate  # noqa: F401

        self.vllm = loading.start_llm(self._model, self.hooks, self.grant)
        self._vocab_size = self.vllm.llm.model_config.get_vocab_size()
        if "vllm_images" in self.hooks.on:
            self._images = import_module(f"{__package__}.hooks.images").ImagePrompts(self.vllm.llm.renderer)
        self.llm = self.vllm.llm
        if self._closed:  # the start was cancelled, which a thread does not notice
            self.vllm.stop()

    async def _stop(self) -> None:
        steps, self._steps = self._steps, None
        if steps:
            steps.close()
        if self.llm is not None:
            await self.llm.abort(list(self._open))  # or they would wait for ever
            await asyncio.to_thread(self.vllm.stop)

    def _params(self, work: Work) -> Any:
        from serve_app.engines.vllm.translate import check_sampling, pooling_params, sampling_params

        if not isinstance(work, Request):
            return pooling_params(work)
        if work.images:
            self.hooks.require("vllm_images", "messages")
        check_sampling(work.sampling, self.llm.vllm_config, self.hooks)
        return sampling_params(work, self._vocab_size, self.hooks)

    async def _results(self, work: Work, params: Any) -> AsyncGenerator[Result, None]:
        """Through vLLM's public interface. Closing the generator aborts the work."""
        from serve_app.engines.vllm.translate import prompt_of

        with self._in_our_terms():
            if isinstance(work, Request) and self._model.task == "transcribe":
                self.hooks.require("vllm_audio", "file")
                prompt = await audio_prompt(self.llm.renderer, work)
            else:
                prompt = await self._images.prompt_of(work) if work.images else prompt_of(work)
            run = self.llm.generate if isinstance(work, Request) else self.llm.encode
            request_id, first = f"{work.id}-{next(self._numbers)}", True
            outputs = run(prompt, params, request_id, lora_request=self._adapters.request_for(work))
            self._open.add(request_id)
            try:
                async for output in outputs:
                    yield self.vllm.progress.result_of(output, work, first=first)
                    first = False
            finally:
                self._open.remove(request_id)
                await outputs.aclose()

    async def _input_mean(self, request: EmbedRequest) -> AsyncGenerator[Result, None]:
        with self._in_our_terms():
            by_rank = await self.llm.collective_rpc("mean_input_embedding", args=(request.prompt_ids,))
        yield Vector(list(by_rank[0]))

    @contextmanager
    def _in_our_terms(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            from vllm.exceptions import VLLMClientError

            if not self._alive:
                raise EngineDied(DIED) from error
            if isinstance(error, ForebayError):
                raise
            if isinstance(error, VLLMClientError):
                raise InvalidRequest(str(error), getattr(error, "parameter", None)) from error
            # The cause's own message may quote the request.
            raise TransientFailure(f"vLLM failed with {type(error.__cause__ or error).__name__}.") from error
