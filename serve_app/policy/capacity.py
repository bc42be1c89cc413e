"""Whether a request fits on a replica. The replica and the gateways apply the same rule."""

from collections.abc import Iterable
from typing import NamedTuple, TypeVar

Victim = TypeVar("Victim")

HEADROOM_TOKENS = 256
"""KV cache kept for a reply. It is not the worst case: an engine that runs out preempts."""

LEAST_HEADROOM_TOKENS = 64
"""What is left of it once the reply has grown. With none, long replies would often be preempted."""

PREFILL_STEPS = 2
"""How many steps of prefill a replica may have pending, so that it never waits for work."""

PATIENCE = 12
"""The tokens of pending prefill that a request will wait behind, for each cached token that it gains.

A token that most replicas cache is no gain. The figure is far above 1 because a prefix that is computed
again delays other requests too, and evicts theirs.
"""

PATIENCE_STEPS = 8
"""The most steps of prefill that it waits for, so that a backlog still stays in the gateway."""

MOST_PREEMPTIONS = 8
"""How often a live request gives way to a higher priority. After that it runs to its end."""


class Need(NamedTuple):
    prefill_tokens: int  # the prompt, less what is cached
    prompt_kv_tokens: int  # the prompt, less the blocks that it shares with running requests
    headroom_tokens: int
    trial_tokens: int = 0  # above zero if it is suspected of killing engines: the tokens that will clear it
    preemptible: bool = False  # it makes way for live requests
    insistent: bool = False  # it has made way so often that it no longer does (if preemptible, for prefill)
    patience_tokens: int = 0  # the pending prefill that it would sooner wait for than lose its cached prefix
    priority: int = 0  # its key's; live work of a lower one makes way for it
    spared_tokens: int = 0  # what a shared cache has taken off `prefill_tokens`

    @property
    def kv_tokens(self) -> int:
        return self.prompt_kv_tokens + self.headroom_tokens


class FreeCapacity(NamedTuple):
    """What a replica has left for live requests, and how much of that preemptible work has borrowed."""

    running: int
    slots: int
    kv_tokens: int
    prefill_tokens: int
    suspects: int = 0  # of all gateways; with two, a crash would not tell which caused it
    preemptible_running: int = 0
    preemptible_kv_tokens: int = 0
    preemptible_prefill_tokens: int = 0  # how much more of it may be pending
    claimed: bool = False  # another gateway waits here, and patient requests would keep it waiting for ever
    lowest_priority: int | None = None  # of the live work and the claims that would make way for a higher one

    def for_preemptible(self) -> "FreeCapacity":
        """What is left for more preemptible work, which cannot take back what is borrowed."""
        return FreeCapacity(
            self.running + self.preemptible_running,
            self.slots - self.preemptible_running,
            self.kv_tokens - self.preemptible_kv_tokens,
            self.preemptible_prefill_tokens,
        )

    def fits(self, need: Need) -> bool:
        if need.trial_tokens and self.suspects:
            return False
        left = self.for_preemptible() if need.preemptible else self
        # An empty replica takes anything, or the largest requests could never run.
        if not left.running:
            return True
        return left.has_room(need) and left.has_turn(need)

    def has_room(self, need: Need) -> bool:
        return self.slots > 0 and self.kv_tokens >= need.kv_tokens

    def has_turn(self, need: Need) -> bool:
        return self.prefill_tokens + (0 if self.claimed or need.preemptible else need.patience_tokens) > 0

    def victims(self, need: Need, lower: Iterable[tuple[Victim, Need]]) -> list[Victim] | None:
        """Which of the `lower` must go, in their order, for the need to fit. None if all are too few."""
        left, chosen = self, []
        for victim, held in lower:
            if left.fits(need):
                break
            if held.prefill_tokens or not left.has_room(need):
                chosen.append(victim)
                left = left._replace(
                    running=left.running - 1,
                    slots=left.slots + 1,
                    kv_tokens=left.kv_tokens + held.kv_tokens,
                    prefill_tokens=left.prefill_tokens + held.prefill_tokens,
                )
        return chosen if left.fits(need) else None

    def after(self, need: Need) -> "FreeCapacity":
        suspects = self.suspects + bool(need.trial_tokens)
        if need.preemptible:
            return self._replace(
                suspects=suspects,
                preemptible_running=self.preemptible_running + 1,
                preemptible_kv_tokens=self.preemptible_kv_tokens + need.kv_tokens,
                preemptible_prefill_tokens=self.preemptible_prefill_tokens - need.prefill_tokens,
            )
        return FreeCapacity(
            self.running + 1,
            self.slots - 1,
            self.kv_tokens - need.kv_tokens,
            self.prefill_tokens - need.prefill_tokens,
            suspects,
            self.preemptible_running,
            self.preemptible_kv_tokens,
            preemptible_prefill_tokens=0,  # no preemptible prompt starts while a live one is pending
            claimed=self.claimed,
            lowest_priority=self.lowest_priority,
        )
