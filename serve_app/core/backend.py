"""What the front of a gateway needs from the fleet behind it."""

from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from serve_app.core.events import Event
from serve_app.core.request import Request, Work
from serve_app.core.status import Quota, Status
from serve_app.core.trail import Trail, current_trail

Take = Callable[[Event], bool]
"""Is given each event in order, and returns True when it wants no more. It never waits."""

Generate = Callable[[Request, Take], Awaitable[None]]
"""Returns when the work has ended or is no longer wanted. Cancelling it cancels the work.

A stage is a `Generate` around another. A token costs a call in each stage, and wakes no task.
"""

Urgency = Literal["live", "due", "preemptible"]
"""`preemptible` runs only on capacity that live requests leave, and waits without a limit.

`due` is preemptible work that is late: it goes before the rest, and replicas are added for it.
"""

current_urgency: ContextVar[Urgency] = ContextVar("urgency", default="live")
"""The urgency of the requests that this task makes. A batch sets it, so no API format need know of it."""


@dataclass(slots=True)
class Ticket:
    """One client request, which all its generations share. It never leaves the gateway."""

    key_name: str
    prompt_tokens: int  # as `usage` counts them: each prompt once
    reply_tokens: int = 0  # the most that all its choices may make
    audio_s: int = 0  # the length of its recording
    # Like a beam search, it comes in steps that each wait their turn in the fair queue.
    stepwise: bool = False
    fingerprint: str = ""  # of the model whose token ids it has; by default, the present one
    urgency: Urgency = field(default_factory=current_urgency.get)
    trail: Trail | None = field(default_factory=current_trail.get)
    # What its key is charged. The scheduler adds up the work done, and a complete reply sets it to its usage.
    used_tokens: int = 0
    gpu_s: float = 0.0  # its part of the GPU time of the replicas that ran it, as the scheduler adds it up
    # Only the scheduler writes these three.
    queued_prompt_tokens: int = 0  # the part of `prompt_tokens` that generations have been counted with
    begun: bool = False  # a replica has accepted one of its generations, so a full queue refuses none
    precision: str | None = None  # of the generation that ended last, which the next stage goes on from


class Backend(Protocol):
    """A refusal (`TryLater`) comes before any result, and without waiting."""

    def admit(self, ticket: Ticket, /) -> AbstractAsyncContextManager[None]:
        """Count a client request against its key's limits for the length of the block."""

    async def run(self, work: Work, ticket: Ticket, take: Callable[[Any], bool | None], /) -> None:
        """Queue the work, pick a replica, and migrate when that is lost. Otherwise it is like `Generate`."""

    def check_queue(self, model: str, key_name: str) -> None:
        """Raises `QueueFull` if the key's next request would be refused, whatever its size."""

    def set_models(self, models: Sequence[Any], /) -> None:
        """Take new work only for these `ModelSettings`. What has begun stays with its own version."""

    def is_awake(self, model: str, /) -> bool:
        """Whether a replica takes requests now."""

    @property
    def gateways(self) -> int:
        """How many the cluster has."""

    def status(self) -> Status:
        """The whole cluster's state. Forebay is healthy while no model has a `problem`."""

    def set_key_limits(self, limits: Mapping[str, Mapping[str, Any]], /) -> None:
        """Give the live settings a share for each of these keys, whatever the config lists."""

    @property
    def learnt(self) -> Mapping[str, bytes]:
        """What the autoscaler of each served model has learnt, for the store."""

    def recall(self, learnt: Mapping[str, bytes], /) -> None:
        """Offer the autoscalers what was stored."""

    def quota(self, key_name: str) -> Quota:
        """As of the key's last admission, refusal or finished request in this gateway."""

    def exposition(self) -> Iterator[bytes]:
        """The whole cluster's metrics, in Prometheus's text format. Each piece takes little time."""
