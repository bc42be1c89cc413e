"""What gateways and replicas say to each other."""

from collections.abc import Callable
from typing import Literal

from msgspec import Struct

from serve_app.core.adapters import AdapterCapacity
from serve_app.core.engine import Capacity
from serve_app.core.events import Result
from serve_app.core.request import Work
from serve_app.policy.capacity import FreeCapacity, Need

HEARTBEAT_S = 0.25

Cause = Literal["died", "frozen", "stalled", "drained", "dropped", "yielded", "preempted", "swapped"]
"""Why a request migrates. A batch `yielded` to live work, and live work is `preempted` by priority."""
FAULTS = ("died", "frozen", "stalled")

Readiness = Literal["running", "draining", "asleep"]
"""A draining replica gets no new work. One that sleeps or stops has dropped all it had, and falls silent."""


class Assignment(Struct):
    """One attempt at one request. Its number is never reused, so a superseded attempt is known."""

    gateway_id: str
    attempt: int
    need: Need
    work: Work
    claims_adapter_slot: bool = False  # if refused for lack of one, the replica frees one for this adapter
    prefix_keys: list[int] = []  # of the prompt, for the replica to pass on
    key_name: str | None = None  # the same; None for preemptible work, for which no room is kept


Cancellation = int
"""The number of an attempt that is no longer wanted."""
Send = Callable[[str, Assignment | Cancellation], None]
"""Send to the named replica. Its reports tell what comes of it."""


class Ending(Struct, array_like=True):
    """How an attempt ended, when not with a last result."""

    attempt: int
    kind: Literal["refused", "yielded", "invalid", "bad_adapter", "failed", "transient", "unavailable"]
    message: str = ""
    param: str | None = None


class Turn(Struct, array_like=True):
    """A prompt that the replica has accepted."""

    prefix_keys: list[int]
    key_name: str | None


class Report(Struct, array_like=True):
    """One replica's news for one gateway: a message for each engine step, or a heartbeat."""

    replica_id: str
    model: str
    fingerprint: str
    capacity: Capacity
    free: FreeCapacity
    running: int
    stalled_s: float  # how long the engine has held work without a step
    alive: bool
    accepted: list[int]
    results: list[tuple[int, Result]]
    endings: list[Ending]
    kv_held_tokens: int = 0  # for this gateway's requests, with their headroom
    adapters: AdapterCapacity | None = None  # None without `lora`
    turns: list[Turn | int] = []  # of other gateways, in order; a number is the `tip_of` one that has ended
    state: Readiness = "running"
    gpu: str = ""  # its type, where that is known
    precision: str = ""  # as `ModelSettings.precision` gives it
    gpus: float = 0.0  # how many it holds; of one that models share, its part of the memory
