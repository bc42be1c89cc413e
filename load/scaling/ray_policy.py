"""Ray Serve's built-in autoscaling policy, on a virtual clock. A test holds it to Ray's own code.

It gets the same samples as Forebay's: the whole queue, twice a second, where Serve by default
sends them every 10 s.
"""

import itertools
import math
from collections import deque
from dataclasses import dataclass

from serve_app.policy.scaling import Bounds, Decision, Observation


@dataclass(frozen=True)
class RaySettings:
    """The delays and the look-back default to Ray's."""

    target_share: float = 0.75  # target_ongoing_requests, as a share of a replica's slots
    upscale_delay_s: float = 30
    downscale_delay_s: float = 600
    look_back_period_s: float = 30

    def __str__(self) -> str:
        return (
            f"{self.target_share:.0%}, up {self.upscale_delay_s:g} s, "
            f"down {self.downscale_delay_s:g} s, look-back {self.look_back_period_s:g} s"
        )


GRID = [
    RaySettings(*values)
    for values in itertools.product((0.5, 0.625, 0.75, 0.875), (0, 30), (60, 180, 600), (5, 30))
]


class RayPolicy:
    def __init__(self, settings: RaySettings) -> None:
        self.mean_depth = 0.0
        self._settings = settings
        self._samples: deque[tuple[float, int]] = deque()
        self._total = 0
        self._direction = 0
        self._since_s = 0.0

    def replica_started(self, startup_s: float) -> None:
        """Ray's policy does not use start-up times."""

    def decide(self, observation: Observation, bounds: Bounds) -> Decision:
        depth = observation.demand.queued + observation.demand.running
        self._samples.append((observation.now_s, depth))
        self._total += depth
        while self._samples[0][0] <= observation.now_s - self._settings.look_back_period_s:
            self._total -= self._samples.popleft()[1]
        self.mean_depth = self._total / len(self._samples)
        replicas = min(max(self._replicas(observation), bounds.min_replicas), bounds.max_replicas)
        return Decision(replicas, "The mean queue depth has been off its target for the delay.")

    def _replicas(self, observation: Observation) -> int:
        settings, current = self._settings, observation.ready + observation.starting
        if not observation.ready:
            return max(current, 1 if self.mean_depth else 0)
        desired = math.ceil(self.mean_depth / (settings.target_share * observation.capacity.slots))
        direction = (desired > current) - (desired < current)
        if direction != self._direction:
            self._direction, self._since_s = direction, observation.now_s
        delay_s = settings.upscale_delay_s if direction > 0 else settings.downscale_delay_s
        if not direction or observation.now_s - self._since_s < delay_s:
            return current
        self._direction = 0
        return desired if current == 1 else max(1, desired)
