"""A worker's life: start the engine, then serve, drain, sleep and wake as its host says."""

import asyncio
import logging
import os
import pickle
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from importlib import import_module
from typing import Any, Literal, Protocol

import psutil
from msgspec import Struct

from serve_app.config.model import ModelSettings
from serve_app.core.background import every
from serve_app.core.cpu_priority import give_way_to_engines
from serve_app.core.engine import Engine
from serve_app.core.errors import EngineDied, ForebayError
from serve_app.core.gpus import Grant
from serve_app.core.status import ReplicaStatus
from serve_app.engines import create_engine, prepare_process
from serve_app.models.hub import download_progress, with_local_files
from serve_app.models.versions import check_files
from serve_app.protocol.heartbeats import POST_EVERY_S, Contact
from serve_app.protocol.link import WorkerLinks
from serve_app.sizing.fit import check_fit
from serve_app.worker.engine_runner import EngineRunner

logger = logging.getLogger("forebay")

Goal = Literal["awake", "draining", "asleep", "unloaded", "stopped"]
"""What a host asks of a worker. One that is `unloaded` sleeps without its weights."""
_LENGTH_BYTES = 4


class Process(Protocol):
    pid: int

    def is_alive(self) -> bool: ...

    async def end(self) -> None: ...


Fork = Callable[[ModelSettings, socket.socket], Awaitable[Process]]
"""Makes a process that runs a `Worker` over the socket."""


class Launch(Struct):
    """The host's first message. After it come goals, one at a time, and lists of contacts."""

    model: ModelSettings
    grant: Grant
    status: ReplicaStatus


class News(Struct):
    status: ReplicaStatus
    reached: bool = False  # the last goal, or the end of its start
    failure: str | None = None  # why the goal was not reached; the worker then exits
    process_bytes: int = 0
    fetched: bool = False  # in a replica across nodes: it has its files, and waits for the goal "awake"


class Channel:
    """Between a host and its child, over a socket pair that no other process can reach."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    @classmethod
    async def over(cls, end: socket.socket) -> "Channel":
        return cls(*await asyncio.open_connection(sock=end))

    def send(self, message: Launch | Goal | list[Contact] | News) -> None:
        if not self._writer.is_closing():
            body = pickle.dumps(message)
            self._writer.write(len(body).to_bytes(_LENGTH_BYTES) + body)

    async def receive(self) -> Any:
        """None once the other end has gone."""
        with suppress(EOFError, OSError):
            size = int.from_bytes(await self._reader.readexactly(_LENGTH_BYTES))
            return pickle.loads(await self._reader.readexactly(size))
        return None

    def close(self) -> None:
        self._writer.close()


def main(end: socket.socket) -> None:
    """In a new process, which its caller ends. It waits for no thread, since one may never finish."""
    size = int.from_bytes(end.recv(_LENGTH_BYTES, socket.MSG_WAITALL))
    launch: Launch = pickle.loads(end.recv(size, socket.MSG_WAITALL))
    prepare_process(launch.model)
    with suppress(ImportError):  # Ray Serve brings it wherever it runs
        asyncio.set_event_loop_policy(import_module("uvloop").EventLoopPolicy())

    async def run() -> None:
        await Worker(launch, await Channel.over(end)).run()

    asyncio.new_event_loop().run_until_complete(run())


class Worker:
    _engine: Engine
    _links: WorkerLinks

    def __init__(self, launch: Launch, host: Channel) -> None:
        self._launch, self._model, self._status, self._host = launch, launch.model, launch.status, host
        self._status.pid = os.getpid()
        self._runner: EngineRunner | None = None
        self._goals: asyncio.Queue[Goal] = asyncio.Queue()
        self._contacts: list[Contact] = []
        self._asleep = False
        self._started = asyncio.Event()

    async def run(self) -> None:
        """Returns when the worker has stopped or failed, or its engine or its host has gone."""
        work = (self._listen(), self._obey(), self._watch_engine(), every(POST_EVERY_S, self._beat))
        tasks = [asyncio.create_task(each) for each in work]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            self._host.close()

    async def _listen(self) -> None:
        while (message := await self._host.receive()) is not None:
            if isinstance(message, list):
                self._contacts = message
                self._link()
            else:
                self._goals.put_nowait(message)

    async def _obey(self) -> None:
        try:
            self._runner = runner = await self._start()
            self._links = WorkerLinks(runner)
            self._started.set()
            self._tell(reached=True, process_bytes=await asyncio.to_thread(_memory_bytes))
            while (goal := await self._goals.get()) != "stopped":
                await self._reach(goal, runner)
                self._tell(reached=True)
            runner.set_state("asleep")
            await self._links.close()
            await self._engine.close()
        except Exception as error:
            known = isinstance(error, ForebayError)
            cause = str(error) if known else f"{type(error).__name__}: {error}"
            logger.info("Replica %s of %s exits.", self._status.id, self._model.name, exc_info=not known)
            self._host.send(News(self._status, failure=cause))

    async def _start(self) -> EngineRunner:
        model = self._model
        await asyncio.to_thread(check_files, model)
        await asyncio.to_thread(check_fit, model, download=True, gpu=self._status.gpu)
        self._engine = create_engine(await asyncio.to_thread(with_local_files, model), self._launch.grant)
        if span := self._launch.grant.span:
            # The nodes start together, since an engine does not wait long for one that is still downloading.
            await self._engine.fetch()
            self._tell(fetched=True)
            await self._goals.get()
            if span.rank:
                await self._engine.follow()
                raise EngineDied("Its part of the engine has died.")
        runner = EngineRunner(
            self._status.id, model, self._engine, await self._engine.start(), gpu=self._status.gpu
        )
        if model.spec.own_process:
            give_way_to_engines()
        return runner

    async def _reach(self, goal: Goal, runner: EngineRunner) -> None:
        if goal in ("asleep", "unloaded"):
            runner.set_state("asleep")
            self._asleep = True
            await self._engine.sleep(keep_weights=goal == "asleep")
            return
        if self._asleep:
            await self._engine.wake()
        self._asleep = False
        state: Literal["draining", "running"] = "draining" if goal == "draining" else "running"
        runner.set_state(state)
        self._status.state = state

    async def _watch_engine(self) -> None:
        await self._started.wait()
        assert self._runner is not None
        await self._runner.beat_until_dead()
        logger.error("Replica %s exits because its engine is dead.", self._status.id)

    def _beat(self) -> None:
        self._status.download = None if self._runner else download_progress(self._model)
        self._tell()

    def _tell(self, **news: Any) -> None:
        self._link()
        if self._runner is not None and not self._asleep:
            self._runner.describe(self._status)
        elif self._asleep:
            self._status.running, self._status.kv_used_tokens, self._status.tokens_per_second = 0, 0, 0.0
        self._host.send(News(self._status, **news))

    def _link(self) -> None:
        if self._runner is not None:
            self._links.follow(self._contacts)


def _memory_bytes() -> int:
    """Of this process and its descendants, without the pages that they share with the fork server."""
    total = 0
    for process in (own := psutil.Process(), *own.children(recursive=True)):
        with suppress(psutil.Error):
            total += process.memory_full_info().uss
    return total
