"""Starts workers from a process that has imported their engine, and has touched no GPU.

Each worker leads a session, by which all its descendants are found. When the host ends, even by SIGKILL, the
server's socket closes and it ends them all.
"""

import asyncio
import os
import signal
import socket
import subprocess
import sys
import traceback
from contextlib import suppress

import psutil

from serve_app.config.engines import ENGINES
from serve_app.config.model import ModelSettings
from serve_app.core.cpu_priority import stop_giving_way
from serve_app.core.errors import StartFailed
from serve_app.core.logs import start_logging
from serve_app.engines import import_for_good
from serve_app.host.reaper import end_sessions, is_alive
from serve_app.host.worker import main

_PID_BYTES = 4
_NO_PID = 2**32 - 1


class WorkerProcess:
    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._leaders = []
        with suppress(psutil.NoSuchProcess):
            self._leaders.append(psutil.Process(pid))

    def is_alive(self) -> bool:
        return any(map(is_alive, self._leaders))

    async def end(self) -> None:
        """Returns when it and its descendants have gone, and their memory with them."""
        await asyncio.to_thread(end_sessions, self._leaders)


class ForkServer:
    """The host's end. It starts the server at once, so that the imports overlap the wait for an order."""

    def __init__(self, modules: tuple[str, ...]) -> None:
        self._modules, self._turn = modules, asyncio.Lock()
        self._start()

    async def fork(self, channel: socket.socket) -> WorkerProcess:
        """A worker that talks to its host over `channel`. Do not cancel it, or that worker is lost."""
        async with self._turn:
            if self._server.poll() is not None:
                self._socket.close()
                self._start()
            with suppress(OSError):
                socket.send_fds(self._socket, [b"+"], [channel.fileno()])
                if answer := await asyncio.get_running_loop().sock_recv(self._socket, _PID_BYTES):
                    if (pid := int.from_bytes(answer)) == _NO_PID:
                        raise StartFailed(
                            "The machine could not make another process. Check its memory and limits."
                        )
                    return WorkerProcess(pid)
        raise StartFailed(
            "The process that imports the engine died, most likely killed for lack of memory. "
            "Its host's log may say more."
        )

    def close(self) -> None:
        """The server then ends any worker that is left, and exits."""
        self._socket.close()

    def _start(self) -> None:
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(False)
        with theirs:
            self._server = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno()), *self._modules],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONUNBUFFERED": "1"},
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # or Ray would kill it with the host, before it could clean up
            )


class ForkServers:
    """One for each engine. `engines` are those that are likely to be needed."""

    def __init__(self, engines: list[str]) -> None:
        self._servers = {engine: ForkServer(ENGINES[engine].preload) for engine in engines}

    async def fork(self, model: ModelSettings, channel: socket.socket) -> WorkerProcess:
        if model.engine not in self._servers:
            self._servers[model.engine] = ForkServer(model.spec.preload)
        return await self._servers[model.engine].fork(channel)

    def close(self) -> None:
        for server in self._servers.values():
            server.close()


def _serve(host: socket.socket, modules: list[str]) -> None:
    stop_giving_way()
    start_logging()
    with suppress(Exception):  # the start meets it again, and reports it
        import_for_good(*modules)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the system then collects the workers that exit
    with suppress(OSError):
        while descriptors := socket.recv_fds(host, 1, 1)[1]:
            with socket.socket(fileno=descriptors[0]) as channel:
                try:
                    pid = os.fork()
                except OSError:  # the workers that there are must go on
                    pid = _NO_PID
                if pid == 0:
                    try:
                        host.close()
                        os.setsid()
                        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                        channel.set_inheritable(False)
                        main(channel)
                    except BaseException:
                        traceback.print_exc()
                    finally:
                        os.killpg(0, signal.SIGKILL)
            host.sendall(pid.to_bytes(_PID_BYTES))
    end_sessions(psutil.Process().children())


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])), sys.argv[2:])
