"""What gateways post on the controller, and what they read there.

A gateway's heartbeat and its answer carry only the entries that have changed (see `changes`).
"""

from msgspec import Struct, field

from serve_app.config.model import ModelSettings
from serve_app.core.engine import Capacity
from serve_app.core.fleet_events import FleetEvent
from serve_app.core.status import Demand, HostStatus, Recent, ReplicaStatus, ScalingDecision, TargetStatus
from serve_app.metrics.recorder import Reading, Series
from serve_app.metrics.totals import Parts
from serve_app.policy.scaling import Bounds, ReplicaType

POST_EVERY_S = 0.5
# The most entries in one message. The rest follows at once, in further heartbeats.
MODELS_AT_ONCE, SERIES_AT_ONCE = 32, 256
REMOVED = "removed"
"""In place of a fingerprint, for a model that the cluster no longer has."""


class Contact(Struct, frozen=True):
    """Where a worker opens its link to a gateway, and what each end must show the other."""

    gateway_id: str
    host: str = ""
    port: int = 0
    worker_secret: bytes = b""
    gateway_secret: bytes = b""


class ModelHeartbeat(Struct):
    demand: Demand
    bounds: Bounds
    capacity: Capacity  # a guess until a replica has reported
    ready: list[str]  # replica ids
    silent: list[str]  # those that have not reported for `kill_after_s`
    stalled: list[str]
    kill_after_s: float = 15
    types: list[ReplicaType] = []  # each type of GPU that it has met


class GatewayHeartbeat(Struct, kw_only=True):
    contact: Contact
    pid: int
    number: int  # rises with each heartbeat
    answered: int  # the number of the last whose answer came
    session: str  # as of that answer
    configured_s: float  # Unix time of its live settings: the newest bounds win
    closing: bool
    leaving: bool = False  # this is its last heartbeat
    urgent: list[str]  # the models for which requests have just begun, or ceased, to wait with none awake
    generation: str  # of the catalog that it serves
    refusal: tuple[str, str] | None  # a generation that it could not load, and why
    retired: list[tuple[str, str]]  # the name and fingerprint of each earlier version with open requests
    models: dict[str, ModelHeartbeat | None]
    origin: str  # its name in the `Parts` of a counter
    counts: dict[Series, Reading | None]
    peaks: dict[Series, float] = {}  # the largest new value of each histogram in `counts`
    totals: dict[Series, Parts | None]  # for a new controller, as it heard them from the last
    learnt: dict[str, bytes | None] = {}  # by earlier autoscalers, from the last controller or the store
    events: list[FleetEvent] = []


class ModelSummary(Struct):
    queued_elsewhere: int = 0
    running_elsewhere: int = 0
    tokens_per_second: float = 0.0
    recent: Recent = field(default_factory=Recent)
    target_replicas: int | None = None
    first_token: TargetStatus | None = None
    replicas: list[ReplicaStatus] = []
    decisions: list[ScalingDecision] = []
    failure: str | None = None
    fingerprint: str | None = None  # of the replicas that the cluster starts now
    context_tokens: int | None = None  # of those replicas, where the config sets it
    precisions: tuple[str, ...] | None = None  # that those may have


class Catalog(Struct):
    """The models that gateways should serve."""

    generation: str
    names: list[str]  # in the config's order


class Summary(Struct):
    """The controller's answer to a gateway's heartbeat."""

    models: dict[str, ModelSummary | None] = {}
    gateway_pids: list[int] = []
    closing: bool = False  # the server is shutting down
    stopped_rollout: str | None = None
    session: str = ""  # a new one means that the controller knows nothing of this gateway
    more: bool = False  # more changes wait for the next heartbeat
    start_over: bool = False  # the gateway was given up for gone, and must count from zero under a new origin
    totals: dict[Series, Parts | None] = {}
    hosts: dict[str, HostStatus | None] = {}
    events: dict[int, FleetEvent | None] = {}
    settings: dict[str, ModelSettings | None] = {}
    learnt: dict[str, bytes | None] = {}  # by each model's autoscaler, for the gateway to keep
    catalog: Catalog | None = None  # once all its `settings` have been sent, and until the gateway serves it
