"""The misses that the target allowed and the fleet did not use, which a busy spell may then draw on."""

import math

from serve_app.policy.scaling.snapshot import Bounds, Observation
from serve_app.policy.scaling.workload import Workload

MEMORY_S = 3600.0
SPEND_S = 600.0  # what was saved is spread over the requests of about this long
AIM = 0.9  # of the target, so that chance seldom takes a whole hour past it
MOST_TIMES = 2.0


class MissBudget:
    def __init__(self) -> None:
        self._saved = self._recent_requests = 0.0

    def observe(self, observation: Observation, bounds: Bounds, work: Workload, elapsed_s: float) -> None:
        in_time = observation.ready * work.holds * bounds.first_token_s / work.service_s
        late = min(max(observation.demand.queued - in_time, 0), work.stayed)
        self._saved *= math.exp(-elapsed_s / MEMORY_S)
        self._saved += AIM * bounds.miss_share * work.stayed - late
        self._recent_requests = self._recent_requests * math.exp(-elapsed_s / SPEND_S) + work.stayed

    def miss_share(self, bounds: Bounds) -> float:
        """What to aim at now. A debt makes it no stricter, since no fleet can undo a cold start."""
        more = max(self._saved, 0) / max(self._recent_requests, 1)
        return min(bounds.miss_share + more, MOST_TIMES * bounds.miss_share, (1 + bounds.miss_share) / 2)
