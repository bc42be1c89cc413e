"""What happened to the fleet. A process records events here, and they leave with its next heartbeat."""

import logging
import time
from collections import deque
from typing import Literal

from msgspec import Struct

logger = logging.getLogger("forebay")

EventKind = Literal[
    "replica_lost",
    "requests_migrated",
    "request_quarantined",
    "start_failed",
    "settings_rejected",
    "rollout_started",
    "rollout_finished",
    "rollout_stopped",
]

MAX_EVENTS = 100
_MAX_MESSAGE_CHARS = 2000
_REPEAT_S = 60
_ALWAYS_NEW = ("rollout_started", "rollout_finished", "rollout_stopped")


class FleetEvent(Struct):
    time: float  # Unix seconds
    kind: EventKind
    message: str
    model: str | None = None
    replica: str | None = None
    requests: int = 0  # how many it touched, where that is known


_unsent: deque[FleetEvent] = deque(maxlen=MAX_EVENTS)


def record_event(
    kind: EventKind, message: str, *, model: str | None = None, replica: str | None = None, requests: int = 0
) -> None:
    """Never blocks. Repeats are merged and their `requests` added up, so keep counts out of `message`."""
    _unsent.append(FleetEvent(time.time(), kind, message[:_MAX_MESSAGE_CHARS], model, replica, requests))


def take_events() -> list[FleetEvent]:
    return [_unsent.popleft() for _ in range(len(_unsent))]


class EventLog:
    """The latest events of every process, as the controller keeps them."""

    def __init__(self) -> None:
        self.events: deque[FleetEvent] = deque(maxlen=MAX_EVENTS)

    def add(self, event: FleetEvent) -> None:
        """Every gateway sees the same loss, and each migrates its own requests. That is one event."""
        for earlier in reversed(self.events):
            if _repeats(event, earlier):
                earlier.requests += event.requests
                return
        self.events.append(event)
        about = " ".join(filter(None, (event.model, event.replica)))
        title = event.kind.replace("_", " ").capitalize() + (f" ({about})" if about else "")
        routine = event.kind in ("rollout_started", "rollout_finished", "requests_migrated")
        logger.log(logging.INFO if routine else logging.WARNING, "%s: %s", title, event.message)


def _repeats(event: FleetEvent, earlier: FleetEvent) -> bool:
    if event.kind in _ALWAYS_NEW or event.time - earlier.time > _REPEAT_S:
        return False
    if (event.kind, event.model) != (earlier.kind, earlier.model):
        return False
    if event.kind == "replica_lost":  # the first witness gives the cause
        return event.replica == earlier.replica
    # Each try at a start has a new replica id.
    return event.message == earlier.message and (
        event.kind == "start_failed" or event.replica == earlier.replica
    )
