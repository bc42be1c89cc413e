"""Finding a request that kills engines, without holding up those that only ran beside it.

One that kills on arrival makes no progress between losses. It becomes a suspect, and a replica runs one
suspect at a time, so the next loss points at it. One that kills later is on every replica that is lost.
"""

from collections.abc import Sequence
from dataclasses import dataclass

PROOF_TOKENS = 8
"""A request that makes this many tokens on a replica does not kill on arrival."""

_SUSPECT_STRIKES = 2


@dataclass(slots=True)
class Suspicion:
    strikes: int = 0  # replicas lost in a row before it had made `PROOF_TOKENS` there
    losses: int = 0  # replicas lost while it ran there; one that vanishes without it restarts the count
    vanished: int = 0  # how many replicas had vanished in all, at the last of those losses
    conviction: str | None = None  # why it must be stopped, once it must

    @property
    def trial_tokens(self) -> int:
        return PROOF_TOKENS if self.strikes >= _SUSPECT_STRIKES else 0

    def leave(self, made_tokens: int, *, lost: bool) -> None:
        self.strikes = 0 if made_tokens >= PROOF_TOKENS else self.strikes + lost
        if self.strikes > _SUSPECT_STRIKES:
            self.conviction = f"{self.strikes} engine failures, the last time as the only suspect"


class Quarantine:
    def __init__(self) -> None:
        self._vanished = 0

    def note_loss(self, present: Sequence[Suspicion], max_losses: int, *, crashed: bool) -> None:
        """A `crashed` replica reported its engine's failure. Others vanished, perhaps with their node."""
        before, self._vanished = self._vanished, self._vanished + (not crashed)
        for each in present:
            each.losses = each.losses + 1 if each.vanished == before else 1
            each.vanished = self._vanished
        always_there = [each for each in present if each.losses >= max_losses]
        for each in always_there:
            # Requests that never part, as on a fleet of one, cannot be told apart.
            if len(always_there) == 1 or (crashed and each.losses >= 2 * max_losses):
                each.conviction = f"{each.losses} engine failures in a row (max_losses)"
