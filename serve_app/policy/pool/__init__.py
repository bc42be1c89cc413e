"""What runs on which GPU, and why. Here is what `decide.decide` is told, and what it answers.

The policy remembers nothing, so a snapshot must show the last decision's actions as begun.
Runs in the controller. May import `core`.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from serve_app.policy.pool.traffic import Traffic

State = Literal["starting", "awake", "draining", "sleeping", "asleep", "waking", "stopping"]
"""A worker is `sleeping` on its way to `asleep`. One that starts or wakes may still wait for memory."""


class Fit(NamedTuple):
    """A model on the hosts of one GPU group, as shares of each GPU's memory."""

    group: str
    share: float = 1.0  # awake
    residue: float = 0.0  # asleep
    rank: int = 0  # the place of its GPU type in the model's list


@dataclass(slots=True, kw_only=True)
class Model:
    name: str
    version: str = ""  # workers of another version are replaced
    fits: Sequence[Fit]  # in order of preference
    wanted: int  # by its autoscaler
    min_replicas: int = 0  # always awake
    min_on_demand: int = 0  # of those, how many must not be on spot nodes
    first_token_s: float = 3.0
    slots: int = 16  # the requests that a replica runs at once
    traffic: Traffic = field(default_factory=Traffic)
    trial: bool = False  # start one worker to see that it can, where that is in nobody's way
    may_start: bool = True  # not for a while after a start has failed
    sleeps: bool = True  # whether its engine can
    unloads: bool = True  # whether a worker that is already asleep can drop its weights
    weights_bytes: int = 0  # of host memory, asleep with its weights
    process_bytes: int = 0  # of host memory, for as long as a worker lives
    start_s: float = 60.0
    wake_s: float = 1.0
    reload_s: float = 5.0  # a wake without the weights in host memory
    sleep_s: float = 1.0

    @property
    def needed(self) -> int:
        """What its autoscaler wants may lag behind a first request."""
        return max(self.wanted, self.min_replicas, int(self.trial or self.traffic.waits))


@dataclass(slots=True, kw_only=True)
class Worker:
    id: str
    model: str  # stopped if the snapshot has no such model
    version: str = ""
    state: State
    since_s: float  # when it entered that state
    share: float = 1.0
    residue: float = 0.0
    running: int = 0
    has_weights: bool = True  # in host memory, while it sleeps
    drain_s: float = 3.0  # how long its replies may go on once it drains
    cache_worth: float = 0.0  # of a model's replicas, the lowest goes first


@dataclass(slots=True, kw_only=True)
class Host:
    """One that is up, and has not been released."""

    id: str
    group: str
    node: str = ""
    other_nodes: Sequence[str] = ()
    workers: Sequence[Worker] = ()
    leaving: bool = False  # it takes no new worker, and those that it has are replaced


@dataclass(slots=True, kw_only=True)
class Node:
    free_gpus: float = 0  # that none of the snapshot's hosts holds, even if a host is starting on them
    free_bytes: float = math.inf  # of host memory, that workers may still take
    groups: frozenset[str] | None = None  # whose hosts it can take; None for all


@dataclass(slots=True, kw_only=True)
class Snapshot:
    now_s: float
    models: Sequence[Model]
    hosts: Sequence[Host]
    groups: Mapping[str, float]  # the GPUs that a host holds on a node; a group with none has no limit
    nodes: Mapping[str, Node]
    spans: Mapping[str, int] = field(default_factory=dict)  # a host's nodes, by group; by default one
    elastic: bool = False  # whether the cluster adds and removes nodes, so that an idle host costs money
    spot: Collection[str] = ()  # the groups whose nodes the cloud may take back
    short: Collection[str] = ()  # the groups whose hosts cannot be had now, as `supply` tells


class Action(NamedTuple):
    """A host begins these in order. A start or a wake waits there until those before it have made room.

    A worker that drains gets no new request, until a wake undoes that. A sleep or a stop does not wait
    for replies: they migrate, or wait in the queue.
    """

    kind: Literal["start", "wake", "sleep", "drain", "stop"]
    host: str
    model: str
    worker: str | None  # None for a start, which is of the model's present version
    reason: str  # one sentence
    keep_weights: bool = True  # for a sleep; without them, it is also for a worker that is already asleep


class Decision(NamedTuple):
    actions: list[Action]
    hosts: dict[str, int]  # how many each group should have, with those that are yet to find a node
    release: list[str]  # the hosts to give up; all their workers have been told to stop
