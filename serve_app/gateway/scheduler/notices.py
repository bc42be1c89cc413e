"""Replicas whose nodes have been given notice: what they may still take, and when their streams leave."""

import math
from collections.abc import Sequence

from serve_app.core.status import ReplicaStatus
from serve_app.gateway.scheduler.dispatcher import Dispatcher
from serve_app.gateway.scheduler.placement import Placement

# Before the deadline. With longer than these, as in an eviction, a replica is likely to be replaced first.
_NEAR_S = 300  # it takes only what is sure to end in time
_MOVING_S = 6  # its streams leave as others have room, and so do not pause
_LAST_S = 1  # the rest wait in the queue
_ASSUMED_TOKEN_S = 0.1


class Notices:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._emptying: list[str] = []

    def heed(self, replicas: Sequence[ReplicaStatus], unix_s: float) -> None:
        """Call it in every tick."""
        dispatcher, self._emptying = self._dispatcher, []
        left = {each.id: each.deadline - unix_s for each in replicas if each.deadline}
        for id, left_s in left.items():
            if left_s > _NEAR_S or (placement := dispatcher.placements.get(id)) is None:
                continue
            later = [
                each for each in dispatcher.offered.values() if left.get(each.id, math.inf) > left_s + _LAST_S
            ]
            # The last replica serves to its end. Its streams lose no token, and wait no longer for that.
            placement.reply_tokens = (left_s - _MOVING_S) / _token_s(replicas) if later else None
            if left_s <= _MOVING_S and any(each.precision == placement.precision for each in later):
                self._emptying.append(id)
        for id in self._emptying:
            dispatcher.move_what_fits(id)
            if left[id] <= _LAST_S:
                dispatcher.evacuate(id, "drained")

    def offer_room(self, placement: Placement) -> None:
        """After its report. A stream that must move gets the room before the queue does."""
        for id in self._emptying:
            if placement.free.slots > 0 and id != placement.id and id in self._dispatcher.placements:
                self._dispatcher.move_what_fits(id)


def _token_s(replicas: Sequence[ReplicaStatus]) -> float:
    """The time of a token on the slowest."""
    busy = (each for each in replicas if each.running and each.tokens_per_second)
    return max((each.running / each.tokens_per_second for each in busy), default=_ASSUMED_TOKEN_S)
