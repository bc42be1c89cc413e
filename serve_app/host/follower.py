"""A host's part on each of its other nodes. It runs a process there for each of the host's workers."""

import asyncio
import socket
from collections.abc import Sequence

from msgspec.structs import replace

from serve_app.core.errors import ForebayError
from serve_app.core.gpus import Gpu, Span
from serve_app.host.worker import Channel, Fork, Launch, News, Process


class Follower:
    """The host calls `launch`, `listen` and `proceed` in that order, and `end` at any time."""

    def __init__(self, gpus: tuple[Gpu, ...], address: str, fork: Fork) -> None:
        self._gpus, self._address, self._fork = gpus, address, fork
        self._parts: dict[str, tuple[Channel, Process]] = {}  # by worker
        self._forking = asyncio.Lock()

    async def launch(self, launch: Launch) -> None:
        """Takes the leader's, with this node's rank."""
        assert launch.grant.span is not None
        span = replace(launch.grant.span, address=self._address)
        ours, theirs = socket.socketpair()
        with theirs:
            async with self._forking:
                channel = await Channel.over(ours)
                channel.send(replace(launch, grant=replace(launch.grant, gpus=self._gpus, span=span)))
                self._parts[launch.status.id] = channel, await self._fork(launch.model, theirs)

    async def listen(self, worker: str) -> str | None:
        """Returns None when its process has the model's files, and after that, why the process has ended."""
        channel, process = self._parts[worker]
        # A child of the process may keep the channel open, so its end is not enough to go by.
        while process.is_alive():
            receiving: asyncio.Task[News | None] = asyncio.create_task(channel.receive())
            while process.is_alive() and not receiving.done():
                await asyncio.wait([receiving], timeout=1)
            if receiving.cancel() or (news := receiving.result()) is None:
                break
            if news.failure is not None or news.fetched:
                return news.failure
        return "Its process is gone."

    async def proceed(self, worker: str) -> None:
        self._parts[worker][0].send("awake")

    async def end(self, worker: str) -> None:
        """Returns when its processes have gone."""
        async with self._forking:
            part = self._parts.pop(worker, None)
        if part is not None:
            part[0].close()
            await part[1].end()


def new_span(address: str) -> Span:
    """For the leader, with a port that is free now."""
    with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as probe:
        probe.bind((address, 0))
        return Span(address, probe.getsockname()[1], address)


async def follow(
    followers: Sequence[Follower], launch: Launch, leader: Channel, fetched: asyncio.Event
) -> str:
    """The host's end. It starts all of a worker's processes together, and says why the first one ended."""
    grant, worker, all_fetched = launch.grant, launch.status.id, asyncio.Barrier(len(followers))

    async def run(rank: int, follower: Follower) -> str:
        assert grant.span is not None
        try:
            await follower.launch(replace(launch, grant=replace(grant, span=replace(grant.span, rank=rank))))
            if (cause := await follower.listen(worker)) is None:
                await fetched.wait()
                await all_fetched.wait()
                if rank == 1:
                    leader.send("awake")
                await follower.proceed(worker)
                cause = await follower.listen(worker)
        except (ForebayError, OSError) as error:
            cause = str(error)
        return f"On its node {rank + 1} of {len(followers) + 1}: {cause}"

    tasks = [asyncio.create_task(run(*each)) for each in enumerate(followers, 1)]
    try:
        return await next(asyncio.as_completed(tasks))
    finally:
        for task in tasks:
            task.cancel()
