"""vLLM on a replica's other nodes, as `vllm serve --headless` runs it. Importing this imports vLLM."""

from contextlib import ExitStack

from vllm.v1.executor.multiproc_executor import MultiprocExecutor

from serve_app.config.model import ModelSettings
from serve_app.core.gpus import Grant
from serve_app.engines.vllm.hooks import Hooks
from serve_app.engines.vllm.hooks.start_log import raising_root_cause
from serve_app.engines.vllm.loading import build_config, check_devices


def follow(model: ModelSettings, grant: Grant) -> None:
    """Blocks until one of this node's ranks has died. The leader's engine core tells them all what to do."""
    check_devices(model)
    config = build_config(model, hooks := Hooks(), grant.footprint, grant.span)
    with ExitStack() as stack:
        if "vllm_start_log" in hooks.on:
            stack.enter_context(raising_root_cause(config.logging_config))
        executor = MultiprocExecutor(config, monitor_workers=False)
    executor.start_worker_monitor(inline=True)
