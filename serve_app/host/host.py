"""A host obeys the controller's orders, and alone grants its GPUs' memory.

It refuses an order that would overfill them. So a controller may die at any moment, or be wrong.
"""

import asyncio
import logging
import socket
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from copy import copy
from typing import Any

from msgspec.structs import replace

from serve_app.config.model import ModelSettings
from serve_app.core.background import in_background
from serve_app.core.errors import ForebayError
from serve_app.core.fleet_events import Outbox
from serve_app.core.gpus import Gpu, Grant
from serve_app.engines.gpus import gpu_memory
from serve_app.host.follower import Follower, follow, new_span
from serve_app.host.memory import free_memory_bytes
from serve_app.host.worker import Channel, Fork, Goal, Launch, News, Process
from serve_app.policy.pool import State
from serve_app.protocol.heartbeats import POST_EVERY_S, Contact
from serve_app.protocol.hosts import HostHeartbeat, HostReply, Order, Place, StartFailure, Step, WorkerRecord

logger = logging.getLogger("forebay")

_ROUNDING = 1e-6
_MEMORY_SLACK = 0.02  # of a GPU, by which a measure may fall short
_FETCH_S = 0.02  # what it usually takes to fetch orders
_SILENT_S = 3
_FROZEN_S = 15  # of silence in the middle of a sleep or a wake, for which others may be waiting
_STEP_TIMEOUT_S = 600
_STOP_TIMEOUT_S = 10
_ABANDONED_POSTS = 60  # that a host which must go waits for a controller
_SLEEPS = ("asleep", "unloaded")
_GONE = "Its process is gone."
_KILLED = (
    "Its process died while it started, most likely killed for lack of memory. "
    "Free some memory, or choose a smaller model or context."
)


AskController = Callable[..., Awaitable[Any]]
"""Takes a method's name and arguments. Returns None if the controller did not answer."""


class _Lost(Exception):
    """The worker cannot go on."""


class _Child:
    """One worker, as its host keeps it."""

    def __init__(self, record: WorkerRecord, model: ModelSettings) -> None:
        self.record, self.model = record, model
        self.goal: Goal = "awake"
        self.asked: Goal | None = None  # while the worker is on its way there
        self.answered = False  # whether it has said that it is there
        self.reached: Goal | None = None
        self.held = 0.0  # the share of each GPU that it may be using now
        self.silent_s = 0.0
        self.lost: str | None = None
        self.process: Process | None = None
        self.channel: Channel | None = None
        self.fetched = asyncio.Event()
        self.following: asyncio.Task[None] | None = None  # its processes on the host's other nodes

    def share_at(self, goal: Goal) -> float:
        footprint = self.record.footprint
        return 0.0 if goal == "stopped" else footprint.asleep_share if goal in _SLEEPS else footprint.share

    @property
    def state(self) -> State:
        if self.goal == "stopped" or self.lost:
            return "stopping"
        if self.reached is None:
            return "starting"
        if self.goal in _SLEEPS:
            return "asleep" if self.reached in _SLEEPS and self.asked in (None, *_SLEEPS) else "sleeping"
        if self.reached in _SLEEPS or self.asked in _SLEEPS:
            return "waking"
        return "draining" if self.goal == "draining" else "awake"


class Host:
    def __init__(
        self, place: Place, folder: str, fork: Fork, ask: AskController, followers: Sequence[Follower] = ()
    ) -> None:
        """`folder` is the same for all hosts of a node."""
        self._place, self._fork, self._ask, self._followers = place, fork, ask, followers
        self._gpus = tuple(Gpu(id, folder) for id in place.gpu_ids)
        self._empty = [gpu_memory(gpu) for gpu in self._gpus]  # other programs may hold some for good
        self._children: dict[str, _Child] = {}
        self._posted: dict[str, WorkerRecord] = {}
        self._failures: list[StartFailure] = []
        self._events = Outbox()
        self._contacts: list[Contact] = []
        self._obeyed = self._unanswered = 0
        self._released = self.leaving = False
        self._change, self._post_due = asyncio.Event(), asyncio.Event()

    async def run(self) -> None:
        """Returns once the host has been released and its last worker has gone."""
        tasks = [asyncio.create_task(each) for each in (self._await_orders(), self._keep_time())]
        try:
            while self._children or not self._released:
                self._post_due.clear()
                await self._post()
                if self._children or not self._released:
                    await self._post_due.wait()
            await self._post()
        finally:
            for task in tasks:
                task.cancel()
            for child in self._children.values():
                self._lose(child, "")

    async def _await_orders(self) -> None:
        while True:
            if has_orders := await self._ask("wait_for_orders", self._place.id, self._obeyed):
                self._post_due.set()
            await asyncio.sleep(POST_EVERY_S if has_orders is None else _FETCH_S)

    async def _keep_time(self) -> None:
        """Time is counted in ticks, so no worker is blamed for a pause here."""
        while True:
            await asyncio.sleep(POST_EVERY_S)
            for child in self._children.values():
                child.silent_s += POST_EVERY_S
                if child.process and not child.process.is_alive():
                    self._lose(child, _GONE)
                elif child.asked and child.silent_s > (_FROZEN_S if child.reached else _STEP_TIMEOUT_S):
                    self._lose(child, "It has stopped responding.")
            self._post_due.set()

    async def _post(self) -> None:
        records = {id: self._describe(child) for id, child in self._children.items()}
        failures = list(self._failures)
        heartbeat = HostHeartbeat(
            place=self._place,
            obeyed=self._obeyed,
            worker_ids=list(records),
            changed=[record for id, record in records.items() if record != self._posted.get(id)],
            failures=failures,
            events=self._events.take(),
            gpu_bytes=min((each.total_bytes for each in self._empty if not each.logical), default=None),
            free_bytes=free_memory_bytes(),
            pretended_bytes=sum(map(_pretended_bytes, self._children.values())),
            leaving=self.leaving,
            released=self._released,
        )
        reply: HostReply | None = await self._ask("post_host", heartbeat)
        self._unanswered = 0 if reply else self._unanswered + 1
        self._posted = records if reply and not reply.resend else {}
        if reply:
            del self._failures[: len(failures)]
            self._take(reply)
        self._released |= self.leaving and self._unanswered > _ABANDONED_POSTS
        for child in self._children.values() if self._released else ():
            # Only once it drains is a count of its streams final.
            is_busy = child.reached == "awake" or (
                child.reached == "draining" and child.record.status.running
            )
            self._aim(child, "draining" if is_busy and child.goal in ("awake", "draining") else "stopped")

    def _take(self, reply: HostReply) -> None:
        if reply.contacts != self._contacts:
            self._contacts = reply.contacts
            for child in self._children.values():
                if child.channel:
                    child.channel.send(reply.contacts)
        for order in reply.orders:
            if order.number > self._obeyed:
                self._obeyed = order.number
                self._posted.pop(order.worker.id, None)
                self._obey(order)
                self._post_due.set()
        self._released |= reply.release
        if reply.resend:
            self._post_due.set()

    def _obey(self, order: Order) -> None:
        record = order.worker
        child = (
            _Child(copy(record), order.settings) if order.kind == "start" else self._children.get(record.id)
        )
        if child is None or child.goal == "stopped":
            return
        goals: dict[str, Goal] = {"start": "awake", "wake": "awake", "drain": "draining"}
        goals["sleep"] = "asleep" if record.has_weights and child.reached != "unloaded" else "unloaded"
        goal = goals.get(order.kind, "stopped")
        if goal in _SLEEPS and not (child.reached and record.footprint.sleeps):
            goal = "stopped"
        others = sum(
            each.share_at(each.goal)
            for each in self._children.values()
            if each is not child and each.lost is None
        )
        if others + child.share_at(goal) > 1 + _ROUNDING:
            logger.warning("A %s of %s was refused: it would overfill a GPU.", order.kind, record.model)
            return
        child.record.reason = record.reason
        if order.kind == "start":
            self._children[record.id] = child
            in_background(self._tend(child))
        if order.kind == "kill":
            self._lose(child, "")
        self._aim(child, goal)

    async def _tend(self, child: _Child) -> None:
        """The whole life of one worker."""
        record = child.record
        try:
            while child.goal != "stopped":
                await self._until(child, lambda: child.goal != child.reached and self._has_room(child))
                await self._step(child, child.goal)
            if child.channel and child.reached in ("awake", "draining"):
                child.channel.send("stopped")
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._until(child, lambda: False), _STOP_TIMEOUT_S)
        except (_Lost, ForebayError, OSError) as error:
            if child.goal == "stopped" or not str(error):
                pass
            elif child.reached is None:
                self._failures.append(StartFailure(record.id, record.model, record.version, str(error)))
            elif child.asked or child.reached in _SLEEPS:  # the gateways tell of one that was serving
                self._events.record("replica_lost", str(error), model=record.model, replica=record.id)
        finally:
            self._lose(child, "")
            if child.channel:
                child.channel.close()
            if child.process:
                await child.process.end()
            if child.following:
                child.following.cancel()
                ends = (each.end(record.id) for each in self._followers)
                await asyncio.gather(*ends, return_exceptions=True)  # a node may be gone
            del self._children[record.id]
            self._changed()

    async def _step(self, child: _Child, goal: Goal) -> None:
        if goal == "stopped":
            return
        record, was, clock = child.record, child.reached, asyncio.get_running_loop().time
        goal = goal if was else "awake"
        began_s, child.held = clock(), max(child.held, child.share_at(goal))
        child.asked, child.answered, child.silent_s = goal, False, 0.0
        if child.channel is None:
            await self._launch(child)
            await self._until(child, lambda: child.answered or child.goal == "stopped")
            if not child.answered:
                return
        else:
            child.channel.send(goal)
            try:
                await asyncio.wait_for(self._until(child, lambda: child.answered), _STEP_TIMEOUT_S)
            except TimeoutError:
                raise _Lost(f"It was still not {goal} after {_STEP_TIMEOUT_S} s.") from None
        if goal in _SLEEPS and was not in _SLEEPS:
            await self._check_memory_came_back(child)
        child.reached, child.asked, child.held = goal, None, child.share_at(goal)
        if step := _step_between(was, goal):
            record.took_s = record.took_s | {step: clock() - began_s}
        self._changed()

    async def _launch(self, child: _Child) -> None:
        record, (ours, theirs) = child.record, socket.socketpair()
        with theirs:
            child.channel = await Channel.over(ours)
            span = new_span(self._place.address) if self._followers else None
            launch = Launch(child.model, Grant(self._gpus, record.footprint, span), record.status)
            if span:
                child.following = asyncio.create_task(self._follow(child, child.channel, launch))
            child.channel.send(launch)
            child.channel.send(self._contacts)
            child.process = await self._fork(child.model, theirs)
        record.status, child.silent_s = replace(record.status, pid=child.process.pid), 0.0
        in_background(self._listen(child, child.channel))
        self._changed()

    async def _follow(self, child: _Child, channel: Channel, launch: Launch) -> None:
        self._lose(child, await follow(self._followers, launch, channel, child.fetched))

    async def _listen(self, child: _Child, channel: Channel) -> None:
        news: News | None
        while (news := await channel.receive()) is not None and news.failure is None:
            child.record.status, child.silent_s = news.status, 0.0
            child.record.process_bytes = news.process_bytes or child.record.process_bytes
            if news.fetched:
                child.fetched.set()
            if news.reached:
                child.answered = True
                self._changed()
        if news is None or news.failure is None:
            self._lose(child, _GONE)
        else:
            what = (
                ""
                if child.reached is None
                else f"It could not {'sleep' if child.asked in _SLEEPS else 'wake'}. "
            )
            self._lose(child, what + news.failure)

    async def _check_memory_came_back(self, sleeper: _Child) -> None:
        def others() -> float:
            return sum(each.held for each in self._children.values() if each is not sleeper)

        for gpu, empty in zip(self._gpus, self._empty, strict=True):
            granted = others()
            free_bytes = (await asyncio.to_thread(gpu_memory, gpu)).free_bytes
            kept = (empty.free_bytes - free_bytes) / empty.total_bytes - max(granted, others())
            if kept > sleeper.share_at("asleep") + _MEMORY_SLACK:
                raise _Lost(f"It kept {kept:.0%} of GPU {gpu.id} while asleep, so it was stopped.")

    def _has_room(self, child: _Child) -> bool:
        others = sum(each.held for each in self._children.values() if each is not child)
        return (share := child.share_at(child.goal)) <= child.held or others + share <= 1 + _ROUNDING

    async def _until(self, child: _Child, condition: Callable[[], bool]) -> None:
        while child.lost is None and not condition():
            await self._change.wait()
        if child.lost is not None:
            died_starting = child.reached is None and child.lost == _GONE
            raise _Lost(_KILLED if died_starting else child.lost)

    def _aim(self, child: _Child, goal: Goal) -> None:
        if child.goal != goal:
            child.goal = goal
            self._changed()

    def _lose(self, child: _Child, cause: str) -> None:
        """An empty cause is not reported."""
        if child.lost is None:
            child.lost = cause
            self._changed()

    def _changed(self) -> None:
        self._change.set()
        self._change = asyncio.Event()
        self._post_due.set()

    def _describe(self, child: _Child) -> WorkerRecord:
        record = copy(child.record)
        record.state, record.silent = child.state, child.silent_s > _SILENT_S
        record.has_weights = "unloaded" not in (child.goal, child.reached)
        return record


def _step_between(was: Goal | None, goal: Goal) -> Step | None:
    if was is None:
        return "start"
    if (was in _SLEEPS) == (goal in _SLEEPS):
        return None
    return "sleep" if goal in _SLEEPS else "wake" if was == "asleep" else "reload"


def _pretended_bytes(child: _Child) -> int:
    is_pretending = child.goal == child.reached == "asleep" and not child.model.spec.loads_weights
    return child.record.footprint.weight_bytes if is_pretending else 0
