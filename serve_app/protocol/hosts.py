"""What hosts post on the controller, and the orders that they read there."""

from functools import cached_property
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from serve_app.core.fleet_events import FleetEvent
from serve_app.core.gpus import Footprint
from serve_app.core.status import ReplicaStatus
from serve_app.policy.pool import State
from serve_app.protocol.heartbeats import Contact

SPOT_LABEL, SPOT = "ray.io/market-type", "spot"
"""Ray's own label, which a node also gets from RAY_NODE_MARKET_TYPE."""

OrderKind = Literal["start", "wake", "sleep", "drain", "stop", "kill"]
Step = Literal["start", "wake", "reload", "sleep"]
"""What takes a worker time. A reload is a wake without the weights in host memory."""


class Group(Struct, frozen=True, dict=True, cache_hash=True):
    """Hosts that are alike. Each group has a Serve deployment of its own."""

    gpus: int
    gpu: str | None = None  # their type; None for any
    cpus: int = 0
    environment: str = ""  # a hash of the code and the `runtime_env` that its processes run
    spot: bool | None = None  # whether its nodes have `SPOT_LABEL`; None for any
    nodes: int = 1  # over which its GPUs are spread evenly; each also gives `cpus`

    @property
    def node_gpus(self) -> int:
        return self.gpus // self.nodes

    @cached_property
    def name(self) -> str:
        """Of its deployment."""
        size = f"{self.gpus}x{self.gpu or 'GPU'}" if self.gpus else f"{self.cpus}xCPU"
        market = {None: "", True: "-spot", False: "-ondemand"}[self.spot]
        spread = f"-{self.nodes}nodes" if self.nodes > 1 else ""
        return f"Host-{size}{spread}{market}-{self.environment[:6]}"

    @cached_property
    def kind(self) -> str:
        """What the pool calls it. Hosts on any node and on demand are one kind, so one can stand in."""
        return replace(self, spot=self.spot or None).name


class Place(Struct, frozen=True, kw_only=True):
    """What a host holds for life."""

    id: str
    group: Group
    node: str = ""
    gpu_ids: tuple[str, ...] = ()
    gpu_type: str | None = None  # as Ray has detected it
    address: str = "127.0.0.1"  # of `node`
    other_nodes: tuple[str, ...] = ()  # of its followers

    @property
    def nodes(self) -> tuple[str, ...]:
        return self.node, *self.other_nodes


class WorkerRecord(Struct, kw_only=True):
    """All that a new controller needs to know of a worker."""

    id: str
    model: str
    version: str = ""
    fingerprint: str = ""
    footprint: Footprint = Footprint()
    status: ReplicaStatus
    state: State = "starting"
    reason: str = ""  # of its last order
    has_weights: bool = True
    silent: bool = False  # its host has not heard from it lately
    process_bytes: int = 0  # of host memory, once it had started
    took_s: dict[Step, float] = {}  # the last of each


class Order(Struct, kw_only=True):
    """The controller repeats it until the host's heartbeat has its number."""

    number: int
    kind: OrderKind
    worker: WorkerRecord  # as it will be once the order is begun
    settings: Any = None  # the `ModelSettings`, for a start


class StartFailure(Struct):
    worker: str
    model: str
    version: str
    cause: str


class HostHeartbeat(Struct, kw_only=True):
    place: Place
    obeyed: int = 0  # the number of the last order that it has begun or refused
    worker_ids: list[str]
    changed: list[WorkerRecord]  # since the last heartbeat that was answered
    failures: list[StartFailure] = []
    events: list[FleetEvent] = []
    gpu_bytes: int | None = None  # of its smallest GPU; None for logical ones
    free_bytes: int = 0  # of its node's memory
    pretended_bytes: int = 0  # that the weights of its simulated sleepers would take of that
    leaving: bool = False  # Serve has told it to stop
    released: bool = False


class HostReply(Struct, kw_only=True):
    orders: list[Order] = []
    contacts: list[Contact] = []  # the gateways that its workers should report to
    resend: bool = False  # the controller does not know some of its workers
    release: bool = False  # it should let its workers finish their streams, and then exit
