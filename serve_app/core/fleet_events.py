"""What happened to the fleet. The events of a gateway or a host leave with its next heartbeat."""

import itertools
import logging
import time
from collections import deque
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

logger = logging.getLogger("forebay")

EventKind = Literal[
    "replica_lost",
    "gateway_lost",
    "node_leaving",
    "requests_migrated",
    "request_quarantined",
    "start_failed",
    "settings_rejected",
    "config_applied",
    "rollout_started",
    "rollout_finished",
    "rollout_stopped",
    "replica_started",
    "replica_woke",
    "replica_slept",
    "replica_stopped",
]
SWAPS = {
    "replica_started": "start",
    "replica_woke": "wake",
    "replica_slept": "sleep",
    "replica_stopped": "stop",
}
"""The action of each event that tells of one of the GPU pool's decisions."""

MAX_EVENTS = 100
_MAX_MESSAGE_CHARS = 2000
_REPEAT_S = 60
_ALWAYS_NEW = (
    "node_leaving",
    "config_applied",
    "rollout_started",
    "rollout_finished",
    "rollout_stopped",
    *SWAPS,
)


class FleetEvent(Struct):
    time: float  # Unix seconds
    kind: EventKind
    message: str
    model: str | None = None
    replica: str | None = None
    requests: int = 0  # how many it touched, where that is known


class Outbox:
    def __init__(self) -> None:
        self._unsent = deque[FleetEvent](maxlen=10 * MAX_EVENTS)

    def record(
        self,
        kind: EventKind,
        message: str,
        *,
        model: str | None = None,
        replica: str | None = None,
        requests: int = 0,
    ) -> None:
        """Repeats are merged and their `requests` added up, so keep counts out of `message`."""
        self._unsent.append(
            FleetEvent(time.time(), kind, message[:_MAX_MESSAGE_CHARS], model, replica, requests)
        )

    def take(self) -> list[FleetEvent]:
        return [self._unsent.popleft() for _ in range(len(self._unsent))]


class EventLog:
    """The latest events of every process, as the controller keeps them."""

    def __init__(self) -> None:
        self.events: dict[int, FleetEvent] = {}  # by a number that rises
        self._numbers = itertools.count()
        # Swaps are routine, and must not push the other events out.
        self._swaps, self._others = deque[int](), deque[int]()

    def add(self, event: FleetEvent) -> list[int]:
        """Returns the numbers of the events that have changed or gone."""
        kept = self._swaps if event.kind in SWAPS else self._others
        # Every gateway sees the same loss, and each migrates its own requests. That is one event.
        for number in () if event.kind in _ALWAYS_NEW else reversed(kept):
            if _repeats(event, earlier := self.events[number]):
                self.events[number] = replace(earlier, requests=earlier.requests + event.requests)
                return [number]
        kept.append(number := next(self._numbers))
        self.events[number], changed = event, [number]
        if len(kept) > MAX_EVENTS:
            changed.append(kept.popleft())
            del self.events[changed[-1]]
        about = " ".join(filter(None, (event.model, event.replica)))
        title = event.kind.replace("_", " ").capitalize() + (f" ({about})" if about else "")
        routine = event.kind in (
            "config_applied",
            "rollout_started",
            "rollout_finished",
            "requests_migrated",
            *SWAPS,
        )
        logger.log(logging.INFO if routine else logging.WARNING, "%s: %s", title, event.message)
        return changed


def _repeats(event: FleetEvent, earlier: FleetEvent) -> bool:
    if event.time - earlier.time > _REPEAT_S:
        return False
    if (event.kind, event.model) != (earlier.kind, earlier.model):
        return False
    if event.kind == "replica_lost":  # the first witness gives the cause
        return event.replica == earlier.replica
    # Each try at a start has a new replica id.
    return event.message == earlier.message and (
        event.kind == "start_failed" or event.replica == earlier.replica
    )
