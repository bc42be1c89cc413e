"""The engine core is forked from a process that has imported vLLM, which is the longest part of a start.

That fork server has touched no GPU and runs none of the worker's threads. The process in which vLLM
inspects a model's class, on a machine that has not started that kind of model yet, is forked from it too.
"""

import os
import pickle
import socket
import stat
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from importlib import import_module
from multiprocessing import connection, forkserver
from multiprocessing.context import ForkServerContext, ForkServerProcess
from pathlib import Path
from typing import Any

from serve_app.config.model import ModelSettings
from serve_app.core.hooks import disabled_speed_hooks
from serve_app.engines.vllm.environment import USER_CHOSE_START_METHOD, set_environment

_PRELOAD = f"{__package__}.preload"


def copy_as_fork_server(model: ModelSettings) -> None:
    """A worker that was itself forked with vLLM imported needs no second import. It must have one thread."""
    server: Any = forkserver._forkserver
    if _PRELOAD not in sys.modules or not _applies(model) or not hasattr(server, "_forkserver_alive_fd"):
        return
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address := connection.arbitrary_address("AF_UNIX"))  # type: ignore[attr-defined]
        listener.listen()
        alive, keeps_alive = os.pipe()
        if not (pid := os.fork()):
            try:
                _hang_up(but={listener.fileno(), alive})
                forkserver.main(listener.detach(), alive, [])
            finally:
                os._exit(0)
    os.close(alive)
    server._forkserver_address, server._forkserver_alive_fd, server._forkserver_pid = (
        address,
        keeps_alive,
        pid,
    )


def _hang_up(but: set[int]) -> None:
    """Whoever holds the other end of the worker's pipes and sockets must see them close when it dies."""
    with Path(os.devnull).open("rb") as nothing:
        for number in {int(path.name) for path in Path("/dev/fd").iterdir()} - {0, 1, 2, *but}:
            with suppress(OSError):  # the listing's own is gone
                if stat.S_IFMT(os.fstat(number).st_mode) in (stat.S_IFIFO, stat.S_IFSOCK):
                    os.dup2(nothing.fileno(), number)  # an object may still own the number


def start_fork_server(model: ModelSettings) -> None:
    """Where there is none yet, a new one imports vLLM while this process does."""
    set_environment()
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
    ruled_out = USER_CHOSE_START_METHOD or model.vllm.get("numa_bind")
    return not (ruled_out or "vllm_head_start" in disabled_speed_hooks())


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
