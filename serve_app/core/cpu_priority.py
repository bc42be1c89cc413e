"""Where cores are few, an engine's step goes before the work that passes its tokens on.

Linux lets a thread that wakes take the core of one that has been running, which is always the engine.
A thread under `SCHED_BATCH` takes an idle core or waits for the running one's time slice to end, and has
the same share of the CPU as before. Threads and processes inherit the policy.

The threads of vLLM's ZeroMQ are left out. Each runs for microseconds, and a token would wait behind them.
"""

import os
import sys
from contextlib import suppress

import psutil

_ZEROMQ_THREAD = "ZMQbg/"


def give_way_to_engines() -> None:
    if sys.platform == "linux":
        _change_policy(os.SCHED_OTHER, os.SCHED_BATCH)


def stop_giving_way() -> None:
    """For a process that is about to start an engine."""
    if sys.platform == "linux":
        _change_policy(os.SCHED_BATCH, os.SCHED_OTHER)


def _change_policy(old: int, new: int) -> None:
    for thread in psutil.Process().threads():
        with suppress(psutil.Error, OSError):  # the thread has ended, or a sandbox forbids it
            is_zeromqs = psutil.Process(thread.id).name().startswith(_ZEROMQ_THREAD)
            if not is_zeromqs and os.sched_getscheduler(thread.id) == old:
                os.sched_setscheduler(thread.id, new, os.sched_param(0))
