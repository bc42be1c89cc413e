"""What `/status` shows, and what the autoscaler sees."""

from typing import Literal, NamedTuple

from msgspec import Struct, field

from serve_app.core.fleet_events import FleetEvent
from serve_app.core.hooks import LostHook

ReplicaState = Literal["starting", "running", "draining", "asleep", "waking"]
MissCause = Literal["max_replicas", "no_gpu", "cold_start", "slow_prompts"]


class Demand(Struct, kw_only=True):
    """One model's work, as one gateway or all of them see it. A request is one generation."""

    queued: int = 0
    running: int = 0
    kv_tokens: int = 0  # what the queued and the running would hold, with their headroom
    preemptible: int = 0  # queued or running, and left out of the other figures; keeps one replica up
    paused: int = 0  # of the queued, those that have had a first token
    oldest_wait_s: float = 0.0  # of the other queued ones
    cut_short: int = 0  # the most attempts in a row that a running request lost before they gave a token
    # The rest only ever rises.
    arrived: int = 0
    finished: int = 0  # left a replica for good, cancelled or not
    timed: int = 0  # live requests that got a first token, and the missed
    missed: int = 0  # waited longer than `first_token_s`, or were refused or timed out by the queue
    slow: int = 0  # those of the missed that would have been late on an idle replica too


class RateLimit(NamedTuple):
    limit: int  # a minute
    remaining: int
    reset_s: float  # until all of it is there again


class Quota(NamedTuple):
    """What a key has left in the whole cluster. None where it has no such limit."""

    requests: RateLimit | None
    tokens: RateLimit | None


class Download(Struct):
    """How much of a model's files a node has fetched from their bucket."""

    done_bytes: int
    total_bytes: int


class ReplicaStatus(Struct, kw_only=True):
    id: str
    state: ReplicaState
    host: str | None = None
    node: str | None = None  # None while it waits for a place in the cluster
    pid: int | None = None
    gpu_ids: list[str] = []
    gpu: str | None = None  # their type, where it is known
    spot: bool = False
    deadline: float | None = None  # Unix seconds: when its node goes, once that has been given notice
    download: Download | None = None
    running: int = 0
    slots: int = 0
    kv_tokens: int = 0
    kv_used_tokens: int = 0
    tokens_per_second: float = 0.0
    prefix_queried_tokens: int = 0
    prefix_hit_tokens: int = 0
    prefix_loaded_tokens: int = 0  # from beyond the GPU
    engine_preemptions: int = 0
    draft_tokens: int = 0
    accepted_draft_tokens: int = 0
    cache_worth: int = 0  # the steps of prefill that its cache has saved in about the last two minutes
    adapters: list[str] = []  # the digests of those that it has loaded
    adapter_loads: int = 0
    refused_adapters: dict[str, str] = {}  # why, by digest
    lost_hooks: list[LostHook] = []


class WorkerStatus(Struct, kw_only=True):
    """One replica, as its host sees it."""

    id: str
    model: str
    state: Literal["starting", "awake", "draining", "sleeping", "asleep", "waking", "stopping"]
    share: float = 0.0  # of each of the host's GPUs, that it holds now
    reason: str = ""  # why it was put in this state


class HostStatus(Struct, kw_only=True):
    """One GPU, or a group of them that work together, with what is awake and asleep on it."""

    id: str
    node: str | None = None
    other_nodes: list[str] = []  # where it spans several, each with as many GPUs
    group: str = ""  # its Serve deployment
    gpu_ids: list[str] = []
    state: Literal["running", "leaving"] = "running"
    workers: list[WorkerStatus] = []


class ScalingDecision(Struct, kw_only=True):
    time: float  # Unix seconds
    replicas: int
    reason: str


class TargetStatus(Struct, kw_only=True, frozen=True):
    """How a model has kept its first-token target over the last 24 hours."""

    first_token_s: float
    miss_share: float  # the target
    actual_miss_share: float | None = None  # None before the first request
    cause: MissCause | None = None  # where no fleet within the bounds could have met the target
    explanation: str | None = None  # of the cause


class Recent(Struct, kw_only=True):
    """One model's last ten seconds, over all gateways."""

    first_token_mean_s: float | None = None  # None when no request had a first token
    first_token_p95_s: float | None = None
    errors: dict[str, int] = {}  # requests, by error code


class ModelStatus(Struct, kw_only=True):
    name: str
    engine: str
    task: str
    commit: str | None = None  # of the hub repository, which every process loads
    tokenizer_commit: str | None = None  # where the tokenizer has one of its own
    queued: int = 0
    running: int = 0
    tokens_per_second: float = 0.0
    recent: Recent = field(default_factory=Recent)
    min_replicas: int = 1
    max_replicas: int = 1
    target_replicas: int = 1
    first_token: TargetStatus | None = None
    replicas: list[ReplicaStatus] = []
    decisions: list[ScalingDecision] = []  # oldest first
    problem: str | None = None  # why the model cannot serve, when it cannot


class AdapterStatus(Struct, kw_only=True):
    name: str
    model: str
    state: Literal["checking", "ready", "refused", "unavailable"]
    problem: str | None = None  # why it is refused or unavailable
    commit: str | None = None  # for a hub id
    digest: str | None = None  # of the config and weights that new requests get
    rank: int | None = None
    replicas: int = 0  # that have it loaded


class Status(Struct, kw_only=True):
    models: list[ModelStatus]
    hosts: list[HostStatus] = []
    adapters: list[AdapterStatus] = []
    gateways: int = 1
    gateway_pids: list[int] = []
    lost_hooks: list[LostHook] = []  # of the gateway that answers
    rejected_settings: str | None = None  # why the last change of live settings was not applied
    stopped_rollout: str | None = None  # why the last change of `args` was not applied
    events: list[FleetEvent] = []  # oldest first
