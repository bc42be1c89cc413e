"""Where cores are few, an engine's step goes before the work that passes its tokens on.

Linux lets a thread that wakes take the core of one that has been running, which is always the engine.
A thread under `SCHED_BATCH` takes an idle core or waits for the running one's time slice to end, and has
the same share of the CPU as before. Threads and processes inherit the policy.

ZeroMQ's threads are left out. Each runs for microseconds, and a token would wait behind three of them.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

_ZEROMQ_THREAD = "ZMQbg/"


def give_way_to_engines() -> None:
    if sys.platform == "linux":
        _change_policy(os.SCHED_OTHER, os.SCHED_BATCH)


def stop_giving_way() -> None:
    """For a process that is about to start an engine."""
    if sys.platform == "linux":
        _change_policy(os.SCHED_BATCH, os.SCHED_OTHER)


@contextmanager
def not_giving_way() -> Iterator[None]:
    """The threads that this one starts meanwhile do not give way."""
    changed = sys.platform == "linux" and _change_thread(0, os.SCHED_BATCH, os.SCHED_OTHER)
    try:
        yield
    finally:
        if changed:
            _change_thread(0, os.SCHED_OTHER, os.SCHED_BATCH)


def _change_policy(old: int, new: int) -> None:
    for thread in psutil.Process().threads():
        with suppress(psutil.Error):  # the thread has ended
            if not psutil.Process(thread.id).name().startswith(_ZEROMQ_THREAD):
                _change_thread(thread.id, old, new)


def _change_thread(thread_id: int, old: int, new: int) -> bool:
    with suppress(OSError):  # the thread has ended, or a sandbox forbids it
        if os.sched_getscheduler(thread_id) == old:
            os.sched_setscheduler(thread_id, new, os.sched_param(0))
            return True
    return False
