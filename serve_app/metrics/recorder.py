"""One process's events, counters and histograms. Unlike Prometheus's own, these know which have changed."""

from bisect import bisect_left
from collections.abc import Iterable
from math import inf
from typing import Generic, TypeVar

from serve_app.core.fleet_events import Outbox

WAIT_BUCKETS_S = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2, 3, 5, 10, 30, 60, 120, 300, inf)
_GAP_BUCKETS_S = (0.005, 0.01, 0.015, 0.025, 0.04, 0.06, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 5, 10, inf)

Series = tuple[str, ...]
"""A metric's name, and then the values of its labels."""
Reading = tuple[float, ...]
"""A counter's one number, or each bucket's own count and then the sum. None of them ever falls."""


class Counter:
    __slots__ = ("_buckets", "_changed", "numbers", "peak", "series")

    def __init__(self, series: Series, buckets: tuple[float, ...], changed: "set[Counter]") -> None:
        self.series, self._buckets, self._changed = series, buckets, changed
        self.numbers = [0.0] * (len(buckets) + 1)
        self.peak = 0.0  # a histogram's largest value since `take_peaks`
        changed.add(self)

    def inc(self, amount: float = 1) -> None:
        self.numbers[0] += amount
        self._changed.add(self)


class Histogram(Counter):
    __slots__ = ()

    def observe(self, value: float) -> None:
        self.numbers[bisect_left(self._buckets, value)] += 1
        self.numbers[-1] += max(value, 0)
        if value > self.peak:
            self.peak = value
        self._changed.add(self)


Kind = TypeVar("Kind", bound=Counter, covariant=True)


class Family(Generic[Kind]):
    """One metric, with a series for each set of label values. The first label is the model."""

    def __init__(
        self,
        recorder: "Recorder",
        kind: type[Kind],
        name: str,
        meaning: str,
        labels: tuple[str, ...] = (),
        buckets: tuple[float, ...] = (),
    ) -> None:
        self.name, self.meaning, self.label_names = f"forebay_{name}", meaning, ("model", *labels)
        self.buckets, self._kind, self._changed = buckets, kind, recorder.changed
        self.members: dict[Series, Kind] = {}
        recorder.families[self.name] = self

    def labels(self, *values: str) -> Kind:
        if (member := self.members.get(series := (self.name, *values))) is None:
            member = self.members[series] = self._kind(series, self.buckets, self._changed)
        return member


class Recorder:
    """Label values come from the config or from fixed lists, never from a request."""

    def __init__(self) -> None:
        self.families: dict[str, Family[Counter]] = {}
        self.changed: set[Counter] = set()
        self.events = Outbox()

        def counter(name: str, meaning: str, *labels: str) -> Family[Counter]:
            return Family(self, Counter, name, meaning, labels)

        def histogram(name: str, meaning: str, buckets: tuple[float, ...]) -> Family[Histogram]:
            return Family(self, Histogram, name, meaning, buckets=buckets)

        self.generated_tokens = counter("generated_tokens_total", "Tokens generated for clients.")
        self.prompt_tokens = counter("prompt_tokens_total", "Prompt tokens, counted once a prompt.")
        self.key_tokens = counter(
            "key_tokens_total", "Tokens by API key name; kind is prompt or generated.", "key", "kind"
        )
        self.adapter_tokens = counter(
            "adapter_tokens_total", "Tokens by adapter; kind is prompt or generated.", "adapter", "kind"
        )
        self.adapter_requests = counter("adapter_requests_total", "Replies begun, by adapter.", "adapter")
        self.requests = counter("requests_total", "Finished HTTP requests.", "route", "outcome")
        self.resumes = counter("resumes_total", "Generations that migrated to another replica.", "cause")
        self.swaps = counter("swaps_total", "Replicas that started, woke, slept or stopped.", "action")
        self.time_to_first_token = histogram(
            "time_to_first_token_seconds", "From a request's arrival to its first token.", WAIT_BUCKETS_S
        )
        self.inter_token = histogram("inter_token_seconds", "Between a stream's tokens.", _GAP_BUCKETS_S)
        self.queue_wait = histogram("queue_wait_seconds", "Time in the gateway's queue.", WAIT_BUCKETS_S)

    def read(self, series: Series) -> Reading | None:
        """None for a series that has been removed."""
        member = self.families[series[0]].members.get(series)
        return None if member is None else tuple(member.numbers)

    def take_changed(self) -> list[Series]:
        changed = [member.series for member in self.changed]
        self.changed.clear()
        return changed

    def take_peaks(self, wanted: Iterable[Series]) -> dict[Series, float]:
        peaks = {}
        for series in wanted:
            if (member := self.families[series[0]].members.get(series)) and member.peak:
                peaks[series], member.peak = member.peak, 0.0
        return peaks

    def forget_adapter(self, name: str) -> None:
        """Adapters come and go, and their series would pile up."""
        for family in (self.adapter_tokens, self.adapter_requests):
            for series in [each for each in family.members if each[2] == name]:
                self.changed.add(family.members.pop(series))

    def reset(self) -> None:
        for family in self.families.values():
            for member in family.members.values():
                member.numbers = [0.0] * len(member.numbers)
