"""What a model takes of a GPU, and what a host grants to a worker."""

import math

from msgspec import Struct

SLEEPER_BYTES = 1_200_000_000  # what a sleeping vLLM keeps of each GPU, by its makers' account
_MOST_FOR_SLEEPERS = 0.25


class Gpu(Struct, frozen=True):
    id: str  # as in CUDA_VISIBLE_DEVICES
    folder: str  # in which the node's engines note memory that is only simulated


class Footprint(Struct, frozen=True, kw_only=True):
    """One replica's needs. A GPU holds any replicas whose shares, awake or asleep, sum to 1 or less."""

    share: float = 1.0  # of each of its GPUs, while it starts, wakes, runs or falls asleep
    asleep_share: float = 0.0
    weight_bytes: int = 0  # the host memory that it takes to keep its weights while it sleeps
    sleeps: bool = False
    usable_share: float = 0.0  # the part of `share` that an engine may plan to fill; 0 leaves that to it
    kv_bytes: int = 0  # on each GPU, where the planner has sized the KV cache; 0 leaves that to the engine


class Span(Struct, frozen=True):
    """Where one process stands in a replica across nodes. The leader has rank 0, and alone takes requests."""

    leader_address: str
    port: int  # on which the nodes meet
    address: str  # of this node
    rank: int = 0


class Grant(Struct, frozen=True):
    gpus: tuple[Gpu, ...] = ()
    footprint: Footprint = Footprint()
    span: Span | None = None


def neighbours_of(models: int, gpus: float) -> int:
    """How many other models may sleep on a model's GPU, so that each has about two places to wake."""
    return min(models - 1, max(math.ceil(2 * models / gpus), 2))


def share_beside_sleepers(asleep_share: float, neighbours: int) -> float:
    """What a model that could use a whole GPU takes, so that others can sleep beside it."""
    return 1 - asleep_share * min(neighbours, int(_MOST_FOR_SLEEPERS / asleep_share)) if asleep_share else 1
