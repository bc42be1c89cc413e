"""A replica in virtual time: the worker's own admission, over an engine that only keeps time."""

from dataclasses import dataclass
from typing import cast

from serve_app.core.engine import Capacity, Engine, EngineStats
from serve_app.core.events import Event, Result
from serve_app.core.request import Request
from serve_app.protocol.messages import Assignment, Ending, Report
from serve_app.worker.occupancy import Occupancy, Reservation

GATEWAY = MODEL = "simulated"


@dataclass(frozen=True)
class Hardware:
    slots: int = 16
    step_ms: float = 60
    prefill_ms_per_token: float = 0
    kv_tokens: int = 10**9
    startup_s: float = 90
    drain_grace_s: float = 3

    @property
    def capacity(self) -> Capacity:
        return Capacity(slots=self.slots, kv_tokens=self.kv_tokens, prefill_tokens=2048)


@dataclass(slots=True, eq=False)
class Run:
    """One attempt."""

    number: int
    reservation: Reservation
    prompt_tokens: int
    output_tokens: int
    prefilled_s: float
    decodes_from_s: float  # on its replica's decoding clock, which stands still during a prefill
    decoding: bool = False


class Replica:
    """It computes one prompt at a time, and meanwhile no reply. Nothing here happens for each token."""

    def __init__(self, replica_id: str, hardware: Hardware, gpu: str = "") -> None:
        self.id, self.capacity, self._gpu = replica_id, hardware.capacity, gpu
        self.runs: dict[int, Run] = {}
        self.step_s, self._prefill_s = hardware.step_ms / 1000, hardware.prefill_ms_per_token / 1000
        self._occupancy = Occupancy(cast(Engine, self), self.capacity, None)
        self._now_s = self._prefilled_s = self._stalled_s = 0.0
        self._decoding = self._prompt_tokens = 0
        self._decodes_from_s = 0.0  # summed over those that decode
        self._accepted: list[int] = []
        self._results: list[tuple[int, Result]] = []
        self._endings: list[Ending] = []

    def stats(self) -> EngineStats:
        decoded_s = self._decoding * self._decoding_clock_s() - self._decodes_from_s
        return EngineStats(kv_used_tokens=self._prompt_tokens + self._tokens_in(decoded_s))

    def take(self, assignment: Assignment, now_s: float) -> Run | None:
        """None if it refuses."""
        self._now_s, work = now_s, cast(Request, assignment.work)
        if not self._occupancy.admits(GATEWAY, assignment.need):
            self._endings.append(Ending(assignment.attempt, "refused"))
            return None
        self._occupancy.add(reservation := Reservation(GATEWAY, assignment.need, lambda: None))
        self._accepted.append(assignment.attempt)
        delivered = len(work.delivered_ids)
        prompt_tokens = len(work.prompt_ids) + delivered
        self._prefilled_s = max(self._prefilled_s, now_s) + prompt_tokens * self._prefill_s
        self._stalled_s += prompt_tokens * self._prefill_s
        run = self.runs[assignment.attempt] = Run(
            assignment.attempt,
            reservation,
            prompt_tokens,
            work.max_tokens - delivered,
            self._prefilled_s,
            self._prefilled_s - self._stalled_s,
        )
        self.advance(run, now_s)
        return run

    def due_s(self, run: Run) -> float:
        """When its prompt or its reply will be done. A later prompt puts the reply's end off."""
        if not run.decoding:
            return run.prefilled_s
        return run.decodes_from_s + run.output_tokens * self.step_s + self._stalled_s

    def advance(self, run: Run, now_s: float) -> bool:
        """End its prompt or its reply if that is due, and return whether it was."""
        self._now_s = now_s
        if self.due_s(run) > now_s + 1e-9:
            return False
        if run.decoding:
            self._occupancy.remove(self.runs.pop(run.number).reservation)
            self._results.append((run.number, Event([0] * run.output_tokens, "length")))
        else:
            self._occupancy.advance(run.reservation, 0)
            self._results.append((run.number, Event([])))
        sign, run.decoding = -1 if run.decoding else 1, True
        self._decoding += sign
        self._prompt_tokens += sign * run.prompt_tokens
        self._decodes_from_s += sign * run.decodes_from_s
        return True

    def stop(self, now_s: float) -> None:
        """Hand over the tokens made so far, so that the replies go on from there."""
        self._now_s = now_s
        for run in self.runs.values():
            if run.decoding:
                made = self._tokens_in(self._decoding_clock_s() - run.decodes_from_s)
                self._results.append((run.number, Event([0] * min(made, run.output_tokens - 1))))
        self.runs.clear()

    def report(self) -> Report:
        occupancy = self._occupancy
        report = Report(
            replica_id=self.id,
            model=MODEL,
            fingerprint="",
            capacity=self.capacity,
            free=occupancy.free_for(GATEWAY),
            running=occupancy.running,
            stalled_s=0,
            alive=True,
            accepted=self._accepted,
            results=self._results,
            endings=self._endings,
            kv_held_tokens=occupancy.held_for(GATEWAY),
            gpu=self._gpu,
        )
        self._accepted, self._results, self._endings = [], [], []
        return report

    def _decoding_clock_s(self) -> float:
        return max(self._now_s, self._prefilled_s) - self._stalled_s

    def _tokens_in(self, decoded_s: float) -> int:
        return round(decoded_s / self.step_s) if self.step_s else 0
