"""Ends whole sessions of processes: a worker's, or those of a private Ray however its command ends.

For the latter it is a process of its own, outside the command's group. The command writes it the sessions to
watch, and the pipe closes when the command ends, even by SIGKILL.
"""

import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import psutil

_GIVE_UP_S = 20


@contextmanager
def reaping(folder: str) -> Iterator[Callable[[int], None]]:
    """Yields a function that takes the pid of a session's leader. Leaving waits until all is gone."""
    # By path, since the command may have found this package through its working folder.
    command = [sys.executable, "-P", __file__, folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, text=True, start_new_session=True) as reaper:
        yield lambda pid: print(pid, file=reaper.stdin, flush=True)


def end_sessions(leaders: list[psutil.Process]) -> None:
    """Blocks until the leaders and all their descendants have gone."""
    deadline_s = time.monotonic() + _GIVE_UP_S
    while (left := _members(leaders)) and time.monotonic() < deadline_s:
        for process in left:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(0.05)


def _members(leaders: list[psutil.Process]) -> set[psutil.Process]:
    """A process keeps its session when it is orphaned, as HAProxy is when its manager dies."""
    # A leader's pid may since have gone to a stranger, whose session is not ours.
    sessions = {each.pid for each in leaders if each.is_running() or not psutil.pid_exists(each.pid)}
    found: set[psutil.Process] = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process not in found and (process in leaders or os.getsid(process.pid) in sessions):
                found |= {process, *process.children(recursive=True)}
    return set(filter(is_alive, found))


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        # A container may never collect a zombie. One with threads left still holds its ports and its GPU.
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    return False


def _reap(folder: str) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    leaders = []
    for line in sys.stdin:
        with suppress(psutil.NoSuchProcess):
            leaders.append(psutil.Process(int(line)))
    end_sessions(leaders)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _reap(sys.argv[1])
