"""What a replica's attempts hold, what is left for each gateway, and which of them must make way."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from serve_app.core.engine import Capacity, Engine
from serve_app.policy.capacity import (
    HEADROOM_TOKENS,
    LEAST_HEADROOM_TOKENS,
    PREFILL_STEPS,
    FreeCapacity,
    Need,
)

_CLAIM_S = 1.5  # longer than a waiting gateway takes to ask again
_OVERDUE_S = 1.0  # until a claim is this old, requests with a cached prefix may overtake it
_LIVE_S = 60  # for how long after a live request the next one is expected
_PREEMPTIBLE_SHARE = 32  # beside live traffic, preemptible prompts get a 32nd of a step by default


@dataclass(slots=True, eq=False)
class Reservation:
    """The capacity that one accepted attempt takes."""

    gateway_id: str
    need: Need  # what the engine does not count yet: a prompt until it is computed, and the headroom
    give_way: Callable[[], object]  # ends the attempt at the event loop's next turn
    resumable: bool = True  # whether the engine could continue it
    computed_tokens: int = 0  # the KV cache that the engine does count; of live work, as of `counted_step`
    counted_step: int | None = None
    yielding: bool = False

    def makes_way_for(self, need: Need) -> bool:
        """Preemptible work does for live work, and live work for a higher priority."""
        if need.preemptible or self.need.preemptible:
            return not need.preemptible
        return self.resumable and not self.need.insistent and self.need.priority < need.priority

    def preempt(self) -> None:
        if not self.yielding:
            self.yielding = True
            self.give_way()


class _Claim(NamedTuple):
    """A refused gateway's right to the next capacity that comes free."""

    need: Need
    since_s: float
    lapses_s: float


class Occupancy:
    def __init__(
        self,
        engine: Engine,
        capacity: Capacity,
        preemptible_step_tokens: int | None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._engine, self._capacity, self._clock = engine, capacity, clock
        self._step_tokens = preemptible_step_tokens or max(capacity.prefill_tokens // _PREEMPTIBLE_SHARE, 16)
        self._live_s = -math.inf  # when live work was last seen
        self._live: Counter[str] = Counter()  # by gateway
        self._preemptible: dict[Reservation, None] = {}
        self._by_priority: dict[int, dict[Reservation, None]] = {}  # live work that gives way to a higher one
        # Replies that grow into their headroom: the step at which none would be left, and the least to keep.
        self._growing: dict[Reservation, tuple[int, int]] = {}
        self.running = self._suspects = self._promised_tokens = 0
        self._live_prefill_tokens = self._preemptible_prefill_tokens = self._preemptible_kv_tokens = 0
        # Refused gateways in order. Capacity goes to them first, or the gateway nearest to this replica
        # would win every race.
        self._claims: dict[str, _Claim] = {}

    @property
    def preemptible_step_tokens(self) -> int | None:
        """The preemptible prefill in one step. A live request that arrives waits for the step to end."""
        return self._step_tokens if self._live or self._clock() < self._live_s + _LIVE_S else None

    def admits(self, gateway_id: str, need: Need) -> bool:
        """If it takes that, live work of a lower priority is preempted."""
        if need.preemptible:
            return self.free_for(gateway_id).fits(need)
        victims = self.free_for(gateway_id, need.priority).victims(need, self._below(need.priority))
        for victim in victims or ():
            victim.preempt()
        if fits := victims is not None:
            self._claims.pop(gateway_id, None)
        else:
            now_s, earlier = self._clock(), self._claims.get(gateway_id)
            self._claims[gateway_id] = _Claim(need, earlier.since_s if earlier else now_s, now_s + _CLAIM_S)
        return fits

    def add(self, reservation: Reservation) -> None:
        self._count(reservation, 1)
        if (need := reservation.need).preemptible:
            self._preemptible[reservation] = None
            return
        if reservation.resumable and not need.insistent:
            self._by_priority.setdefault(need.priority, {})[reservation] = None
        self.make_way(for_prefill=True)

    def remove(self, reservation: Reservation) -> None:
        self._count(reservation, -1)
        self._preemptible.pop(reservation, None)
        self._growing.pop(reservation, None)
        if reservation in (peers := self._by_priority.get(priority := reservation.need.priority, {})):
            del peers[reservation]
            if not peers:
                del self._by_priority[priority]

    def advance(self, reservation: Reservation, tokens: int) -> None:
        """Count new output. Live work needs this only while it has a prefill or a trial to end."""
        need = reservation.need
        self._count(reservation, -1)
        if need.prefill_tokens:
            reservation.counted_step = self._engine.stats().steps
        if need.prefill_tokens and need.headroom_tokens:
            # Headroom below the usual is all that the reply may still make.
            least = LEAST_HEADROOM_TOKENS * (need.headroom_tokens >= HEADROOM_TOKENS)
            self._growing[reservation] = self._engine.stats().steps + need.headroom_tokens, least
        reservation.computed_tokens += need.prompt_kv_tokens + tokens
        if need.prefill_tokens or need.trial_tokens:
            untried = max(need.trial_tokens - tokens, 0)
            reservation.need = need._replace(prefill_tokens=0, prompt_kv_tokens=0, trial_tokens=untried)
        self._count(reservation, 1)

    def use_headroom(self) -> None:
        """Release the headroom that replies have grown into, since the engine now counts those tokens."""
        steps = self._engine.stats().steps  # a step makes a token, and steps are cheaper to count
        for reservation, (last_step, least) in list(self._growing.items()):
            self._count(reservation, -1)
            reservation.need = reservation.need._replace(headroom_tokens=max(last_step - steps, least))
            self._count(reservation, 1)
            if reservation.need.headroom_tokens == least:
                del self._growing[reservation]

    def is_claimed_by(self, gateway_id: str) -> bool:
        return gateway_id in self._claims

    def make_way(self, *, for_prefill: bool = False) -> None:
        """Stop preemptible work, the newest first, until the live requests fit."""
        if not (self._preemptible and self._live):
            return
        slots, kv_tokens = self._capacity.slots - self.running, self._capacity.kv_tokens - self._held_tokens()
        # What is already on its way out counts first.
        for each in sorted(self._preemptible, key=lambda each: each.yielding)[::-1]:
            need = each.need
            # To stop a prompt that fits one step's allowance would idle its slot and gain next to nothing.
            long = max(need.prefill_tokens, need.prompt_kv_tokens) > self._step_tokens
            delays = for_prefill and need.prefill_tokens and long and not need.insistent
            if each.yielding or delays or slots < 0 or kv_tokens < 0:
                slots += 1
                kv_tokens += each.computed_tokens + need.kv_tokens
                each.preempt()

    def held_for(self, gateway_id: str) -> int:
        """The gateway's part of the KV cache that live work uses or is promised. The parts add up."""
        held_tokens = max(self._held_tokens() - self._preemptible_kv_tokens, 0)
        return held_tokens * self._live[gateway_id] // max(self.running - len(self._preemptible), 1)

    def free_for(self, gateway_id: str, priority: float = -math.inf) -> FreeCapacity:
        """The claims of other gateways come first, unless they have less than this priority."""
        capacity, held_tokens = self._capacity, self._held_tokens()
        live = self.running - len(self._preemptible)
        preemptible_kv_tokens = min(self._preemptible_kv_tokens, held_tokens) if live else held_tokens
        prefill_tokens = PREFILL_STEPS * capacity.prefill_tokens
        preemptible_prefill_tokens = PREFILL_STEPS * (self.preemptible_step_tokens or capacity.prefill_tokens)
        priorities = [*self._by_priority, *(claim.need.priority for claim in self._claims.values())]
        free = FreeCapacity(
            live,
            capacity.slots - live,
            capacity.kv_tokens - held_tokens + preemptible_kv_tokens,
            prefill_tokens - self._live_prefill_tokens,
            self._suspects,
            len(self._preemptible),
            preemptible_kv_tokens,
            0 if self._live_prefill_tokens else preemptible_prefill_tokens - self._preemptible_prefill_tokens,
            lowest_priority=min(priorities, default=None),
        )
        for claimant, (need, since_s, lapses_s) in list(self._claims.items()):
            if lapses_s < self._clock():
                del self._claims[claimant]
            elif claimant == gateway_id:
                break
            elif need.priority >= priority:
                overdue = since_s + _OVERDUE_S <= self._clock()
                free = free.after(need)._replace(claimed=free.claimed or overdue)
        return free

    def _below(self, priority: int) -> Iterator[tuple[Reservation, Need]]:
        """With what each holds: those already on their way out, then the lowest priority, newest first."""
        priorities = sorted(each for each in self._by_priority if each < priority)
        lower = [each for level in priorities for each in reversed(self._by_priority[level])]
        for each in sorted(lower, key=lambda each: not each.yielding):
            grown = 0 if each.counted_step is None else self._engine.stats().steps - each.counted_step
            held_tokens = each.need.prompt_kv_tokens + each.computed_tokens + grown
            yield each, each.need._replace(prompt_kv_tokens=held_tokens)

    def _held_tokens(self) -> int:
        return self._engine.stats().kv_used_tokens + self._promised_tokens if self.running else 0

    def _count(self, reservation: Reservation, sign: int) -> None:
        need = reservation.need
        self.running += sign
        self._promised_tokens += sign * need.kv_tokens
        self._suspects += sign * bool(need.trial_tokens)
        if need.preemptible:
            self._preemptible_prefill_tokens += sign * need.prefill_tokens
            self._preemptible_kv_tokens += sign * (reservation.computed_tokens + need.kv_tokens)
            return
        self._live_s = self._clock()
        self._live_prefill_tokens += sign * need.prefill_tokens
        if running := self._live.pop(reservation.gateway_id, 0) + sign:
            self._live[reservation.gateway_id] = running
