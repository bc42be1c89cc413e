"""Starting and stopping vLLM. Importing this module imports vLLM, which takes many seconds."""

import multiprocessing
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import psutil
from vllm import AsyncEngineArgs
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.metrics.loggers import StatLoggerBase

from serve_app.config.model import ModelSettings
from serve_app.core.errors import StartFailed
from serve_app.core.gpus import Footprint, Grant, Span
from serve_app.core.hooks import note_lost_hook
from serve_app.engines.vllm.arguments import typed_arguments
from serve_app.engines.vllm.environment import can_run_flashinfer
from serve_app.engines.vllm.failures import NO_DRIVER, in_short
from serve_app.engines.vllm.formats import with_image_defaults
from serve_app.engines.vllm.hooks import CPU_WORKER, Hooks, cache_groups, head_start, misfit
from serve_app.engines.vllm.hooks.scheduler import install_scheduler
from serve_app.engines.vllm.hooks.start_log import raising_root_cause
from serve_app.engines.vllm.outputs import Progress
from serve_app.engines.vllm.tiers import check_layers

_EXIT_S = 30
_ALONE = Footprint()


class _StepLogger(StatLoggerBase):  # type: ignore[misc]
    def __init__(self, progress: Progress) -> None:
        self._progress = progress

    def record(self, scheduler_stats: Any, iteration_stats: Any, *args: Any, **others: Any) -> None:
        self._progress.record(scheduler_stats, has_output=iteration_stats is not None)

    def log_engine_initialized(self) -> None:
        pass


@dataclass
class Started:
    llm: Any
    progress: Progress
    processes: list[psutil.Process]  # the engine core's

    async def cache_groups(self, hooks: Hooks) -> list[Any]:
        if "vllm_cache_groups" in hooks.on:
            return await cache_groups(self.llm)
        if "vllm_cache_groups" in hooks.lost:
            return []
        return list(self.llm.get_kv_cache_group_metadata())

    def stop(self) -> None:
        """Blocks. vLLM kills its slow processes and returns while they still hold their memory."""
        family = list(self.processes)
        for process in self.processes:
            with suppress(psutil.NoSuchProcess):
                family += process.children(recursive=True)
        self.llm.shutdown()
        deadline = time.monotonic() + _EXIT_S
        while any(map(_holds_memory, family)) and time.monotonic() < deadline:
            time.sleep(0.05)


def start_llm(model: ModelSettings, hooks: Hooks, grant: Grant) -> Started:
    if model.nodes > 1 and grant.span is None:  # vLLM would wait for nodes that nobody starts
        raise StartFailed(
            f"'{model.name}' spans {model.nodes} nodes, which needs a Ray cluster. "
            "If this machine has all its GPUs, set 'nodes_per_replica: 1' or --nnodes 1."
        )
    check_devices(model)
    arguments, earlier = typed_arguments(model), set(multiprocessing.active_children())
    with ExitStack() as stack:
        if not misfit("vllm_head_start"):  # it is needed before there is a config to choose hooks by
            stack.enter_context(head_start.forking(model))
        config = build_config(model, hooks, grant.footprint, grant.span)
        if "vllm_start_log" in hooks.on:
            stack.enter_context(raising_root_cause(config.logging_config))
        progress = Progress(config.model_config.max_model_len)
        llm = AsyncLLM.from_vllm_config(
            config,
            usage_context=UsageContext.OPENAI_API_SERVER,
            stat_loggers=[lambda *_: _StepLogger(progress)],
            enable_log_requests=arguments["enable_log_requests"],
            disable_log_stats=arguments["disable_log_stats"],
        )
    cores = set(multiprocessing.active_children()) - earlier
    return Started(llm, progress, [psutil.Process(core.pid) for core in cores])


def build_config(
    model: ModelSettings, hooks: Hooks | None = None, footprint: Footprint = _ALONE, span: Span | None = None
) -> Any:
    """vLLM's whole configuration. The hooks go in last: which apply depends on what vLLM chose."""
    config = _engine_config(model, footprint, span)
    check_layers(model, config)
    if model.generates and _picks_flashinfer_where_triton_can_serve(config) and not can_run_flashinfer():
        attention = config.attention_config
        attention.backend = type(attention)(backend="TRITON_ATTN").backend
    hooks = hooks or Hooks()
    hooks.choose(config, model)
    install_scheduler(config, hooks.on)
    if "vllm_cpu_worker" in hooks.on:
        config.parallel_config.worker_cls = CPU_WORKER
    return config


def _engine_config(model: ModelSettings, footprint: Footprint, span: Span | None) -> Any:
    place = (
        {"node_rank": span.rank, "master_addr": span.leader_address, "master_port": span.port} if span else {}
    )

    def create(**more: Any) -> Any:
        arguments = AsyncEngineArgs(**more | with_image_defaults(typed_arguments(model), model) | place)
        # In any other context, large GPUs get small batches.
        return arguments.create_engine_config(
            UsageContext.OPENAI_API_SERVER, headless=bool(span and span.rank)
        )

    sizes = {"gpu_memory_utilization": footprint.usable_share, "kv_cache_memory_bytes": footprint.kv_bytes}
    granted = {name: size for name, size in sizes.items() if size}
    if not footprint.sleeps:
        return create(**granted)
    try:
        return create(**granted, enable_sleep_mode=True)
    except ValueError as error:  # such as for a KV connector that has registered the cache's memory
        config = create(**granted)
        note_lost_hook("vllm_sleep", "A replica is stopped instead of sleeping.", in_short(error))
        return config


def _picks_flashinfer_where_triton_can_serve(config: Any) -> bool:
    """vLLM picks that attention without asking whether its kernels can be built."""
    if not current_platform.is_cuda() or config.attention_config.backend or config.model_config.use_mla:
        return False
    major, minor = current_platform.get_device_capability()
    # Hopper's FlashAttention reads an FP8 cache, and before 8.9 Triton cannot.
    for_fp8 = config.cache_config.cache_dtype.startswith("fp8") and (major, minor) >= (8, 9) and major != 9
    return bool(major == 10 or for_fp8)


def _holds_memory(process: psutil.Process) -> bool:
    # A container may have no init to collect an orphan, so psutil's own wait could last for ever.
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def check_devices(model: ModelSettings) -> None:
    if not model.gpus:
        if not current_platform.is_cpu():
            raise StartFailed(f"'{model.name}' has 'gpus_per_replica: 0', which needs vLLM's CPU build.")
        return
    if current_platform.is_unspecified():
        raise StartFailed(f"Cannot load '{model.model}': {NO_DRIVER}")
    if current_platform.is_cpu():
        raise StartFailed(
            f"'{model.name}' needs {model.gpus} GPU(s), and this is vLLM's CPU build. "
            "Install the 'vllm' extra, or set 'gpus_per_replica: 0' or 'engine: transformers'."
        )
    if (found := current_platform.device_count()) < (needed := model.gpus // model.nodes):
        raise StartFailed(
            f"'{model.name}' needs {needed} GPU(s), and vLLM sees {found}. "
            "Check nvidia-smi and CUDA_VISIBLE_DEVICES, or lower 'gpus_per_replica'."
        )
