"""What gateways and replicas post on the controller, and what they read there."""

from msgspec import Struct, field

from serve_app.core.engine import Capacity
from serve_app.core.fleet_events import FleetEvent
from serve_app.core.status import Demand, Recent, ReplicaStatus, ScalingDecision
from serve_app.metrics.samples import Samples
from serve_app.policy.scaling import Bounds

POST_EVERY_S = 0.5
REMOVED = "removed"
"""In place of a fingerprint, for a model that the cluster no longer has."""


class Contact(Struct, frozen=True):
    """Where a worker opens its link to a gateway, and what each end must show the other."""

    gateway_id: str
    host: str = ""
    port: int = 0
    worker_secret: bytes = b""
    gateway_secret: bytes = b""


class Totals(Struct):
    """The counters as a gateway last heard them, from which a new controller counts on."""

    controller_id: str = ""
    cluster: Samples = {}
    own: Samples = {}  # the gateway's part of them


class ModelHeartbeat(Struct):
    demand: Demand
    bounds: Bounds
    capacity: Capacity  # a guess until a replica has reported
    ready: list[str]  # replica ids
    silent: list[str]  # those that have not reported for `kill_after_s`
    stalled: list[str]
    kill_after_s: float = 15


class GatewayHeartbeat(Struct):
    contact: Contact
    pid: int
    configured_s: float  # Unix time of its live settings: the newest bounds win
    models: dict[str, ModelHeartbeat]
    samples: Samples
    closing: bool
    totals: Totals | None  # empty at first, and then None unless the controller has asked


class ReplicaHeartbeat(Struct):
    model: str
    status: ReplicaStatus
    failure: str | None = None  # why it could not start
    startup_s: float = 0.0  # from the start of its process until it was ready, or failed


class ModelSummary(Struct):
    queued_elsewhere: int = 0
    running_elsewhere: int = 0
    tokens_per_second: float = 0.0
    recent: Recent = field(default_factory=Recent)
    target_replicas: int | None = None
    replicas: list[ReplicaStatus] = []
    decisions: list[ScalingDecision] = []
    failure: str | None = None
    fingerprint: str | None = None  # of the replicas that the cluster starts now
    context_tokens: int | None = None  # of those replicas, where the config sets it


class Summary(Struct):
    """The controller's answer to a gateway's heartbeat."""

    models: dict[str, ModelSummary] = {}
    samples: Samples | None = {}  # None asks for the gateway's `totals`
    gateway_pids: list[int] = []
    condemned: list[str] = []  # replicas that the reader should kill
    closing: bool = False  # the server is shutting down
    events: list[FleetEvent] = []
    stopped_rollout: str | None = None
    controller_id: str = ""
