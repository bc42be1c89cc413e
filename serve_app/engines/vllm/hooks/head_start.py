"""The engine core's process imports vLLM while the replica's own does, and not after it.

That import is the longest part of a small model's start. A fork server makes it, and the engine core is
forked from that server, which has touched no GPU and runs none of the replica's threads. So is the
process in which vLLM inspects a model's class, on a machine that has not started that kind of model yet.
"""

import os
import pickle
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from importlib import import_module
from multiprocessing import forkserver
from multiprocessing.context import ForkServerContext, ForkServerProcess
from typing import Any

from serve_app.config.model import ModelSettings
from serve_app.core.hooks import disabled_speed_hooks

_PRELOAD = f"{__package__}.preload"
_USER_CHOSE = "VLLM_WORKER_MULTIPROC_METHOD" in os.environ  # before `set_environment` gives it a default


def start_fork_server(model: ModelSettings) -> None:
    """Call it after `set_environment`, and before vLLM is imported."""
    if _applies(model):
        forkserver.set_forkserver_preload([_PRELOAD])
        forkserver.ensure_running()
        import_module(_PRELOAD)


@contextmanager
def forking(model: ModelSettings) -> Iterator[None]:
    from vllm.model_executor.models import registry
    from vllm.v1.engine import utils

    usual_context, usual_run = utils.get_mp_context, registry._run_in_subprocess

    def context() -> Any:
        spawning = usual_context()  # it also sets variables
        return _Context() if _may_fork() else spawning

    def run(fn: Callable[[], Any]) -> Any:
        return _run_forked(fn) if _may_fork() else usual_run(fn)

    if _applies(model):
        utils.get_mp_context, registry._run_in_subprocess = context, run
    try:
        yield
    finally:
        utils.get_mp_context, registry._run_in_subprocess = usual_context, usual_run


def _may_fork() -> bool:
    """vLLM's own reasons not to. If an import has touched the GPU here, it may have in the server."""
    from vllm.utils.system_utils import cuda_is_initialized, in_wsl, xpu_is_initialized

    return not (cuda_is_initialized() or xpu_is_initialized() or in_wsl())


def _run_forked(function: Callable[[], Any]) -> Any:
    import cloudpickle

    with ProcessPoolExecutor(1, _Context()) as pool:
        return pool.submit(_run_with_plugins, cloudpickle.dumps(function)).result()


def _run_with_plugins(pickled: bytes) -> Any:
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    return pickle.loads(pickled)()


def _applies(model: ModelSettings) -> bool:
    # numactl must run the interpreter itself.
    return not (_USER_CHOSE or model.vllm.get("numa_bind") or "vllm_head_start" in disabled_speed_hooks())


class _Variables:
    """Unpickling this gives a process the variables that vLLM has set since the fork server started."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _set_variables, (dict(os.environ),)


def _set_variables(variables: dict[str, str]) -> None:
    # Only what differs: setproctitle finds its space through the first variables, and `ps` needs the title.
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables.items() - os.environ.items())


class _Process(ForkServerProcess):
    def __getstate__(self) -> dict[str, Any]:
        return {"_variables": _Variables(), **vars(self)}  # first, since the arguments import more of vLLM

    def run(self) -> None:
        # A process that the engine core spawns imports the main module first, which would be Ray's.
        sys.modules["__main__"] = sys.modules.get(_PRELOAD, sys.modules["__main__"])
        super().run()


class _Context(ForkServerContext):
    Process = _Process
