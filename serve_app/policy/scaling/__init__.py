"""How many replicas a model should have, and why. Here is what `autoscaler` is told, and what it answers.

Runs in the controller. May import `core`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from serve_app.core.engine import Capacity
from serve_app.core.status import Demand


@dataclass(frozen=True, slots=True)
class Bounds:
    """What the operator has set."""

    min_replicas: int
    max_replicas: int
    target_queue_depth: float | None  # queued plus running a replica; None leaves it to the policy
    reserve: bool
    idle_s: float  # silence before the last replica goes
    first_token_s: float = 3.0  # a longer wait is a miss
    miss_share: float = 0.05  # of the requests, how many may miss
    min_on_demand: int = 0  # for the pool


class ReplicaType(NamedTuple):
    """The replicas of a model that run on one type of GPU."""

    name: str
    capacity: Capacity
    ready: int
    running: int
    finished: int  # only ever rises
    most: int | None = None  # how many can be had now, where that is known


class Observation(NamedTuple):
    """One model at one moment, summed over the gateways."""

    now_s: float
    demand: Demand
    capacity: Capacity
    ready: int
    starting: int
    startup_s: float | None = None  # what the next replica would take, as when it only has to wake
    types: Sequence[ReplicaType] = ()  # the preferred first; none until a replica has reported


class Decision(NamedTuple):
    replicas: int  # ready plus starting. In a mixed fleet, each type is filled to its `most` before the next.
    reason: str
