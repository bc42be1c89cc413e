"""The CPU time of a server's processes, by kind."""

import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

ENGINE_CORE = "engine core"
_FORK_SERVER = "multiprocessing.forkserver"
_KINDS = {
    "VLLM::": ENGINE_CORE,  # with the processes that run the model for it
    ":Gateway": "gateway",
    ":Host-": "host",
    "serve_app.host.fork_server": "worker",  # with the process that it was forked from
    ":Worker-": "worker",  # in earlier releases
    "ServeController": "Serve's controller",
    "api_server": "API server",
}


def cpu_seconds(pid: int) -> Counter[str]:
    """Of the process and all its descendants."""
    root, seconds = psutil.Process(pid), Counter[str]()
    for process in (root, *root.children(recursive=True)):
        with suppress(psutil.NoSuchProcess, OSError):  # it has ended
            seconds[_kind(process)] += _cpu_s(process)  # type: ignore[assignment]
    return seconds


def _cpu_s(process: psutil.Process) -> float:
    if sys.platform == "linux":  # the process's own clock counts nanoseconds, where /proc counts 10 ms
        return time.clock_gettime(~process.pid << 3 | 2)
    return sum(process.cpu_times()[:2])


def _kind(process: psutil.Process) -> str:
    words = process.cmdline() or [process.name()]
    head = " ".join(words[:4])
    if kind := next((kind for mark, kind in _KINDS.items() if mark in head), None):
        return kind
    if _FORK_SERVER in head and (parent := process.parent()) and parent.cmdline() == words:
        return ENGINE_CORE  # one that could not set its title
    if words[0].startswith("ray::"):
        return words[0].removeprefix("ray::").split()[0].partition(".")[0]
    return Path(next((word for word in words[:3] if word.endswith(".py")), words[0])).name
