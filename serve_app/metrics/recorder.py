"""The counters and histograms that one gateway keeps."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric
from prometheus_client.core import HistogramMetricFamily
from prometheus_client.utils import floatToGoString

_WAIT_BUCKETS_S = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2, 3, 5, 10, 30, 60, 120, 300)
_GAP_BUCKETS_S = (0.005, 0.01, 0.015, 0.025, 0.04, 0.06, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 5, 10, float("inf"))


class Recorder:
    """Label values come from the config or from fixed lists, never from a request."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        self.tokens = TokenCounts()
        registry.register(self.tokens)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"forebay_{name}", meaning, ("model", *labels), registry=registry)

        def histogram(name: str, meaning: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(f"forebay_{name}", meaning, ("model",), buckets=buckets, registry=registry)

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
        self.time_to_first_token = histogram(
            "time_to_first_token_seconds", "From a request's arrival to its first token.", _WAIT_BUCKETS_S
        )
        self.queue_wait = histogram("queue_wait_seconds", "Time in the gateway's queue.", _WAIT_BUCKETS_S)

    def forget_adapter(self, name: str) -> None:
        """Adapters come and go, and their series would pile up."""
        for counter in (self.adapter_tokens, self.adapter_requests):
            counter.remove_by_labels({"adapter": name})


class Gaps:
    """One model's times between tokens."""

    __slots__ = ("counts", "sum_s")

    def __init__(self) -> None:
        self.counts, self.sum_s = [0] * len(_GAP_BUCKETS_S), 0.0

    def observe(self, gap_s: float) -> None:
        self.counts[bisect_left(_GAP_BUCKETS_S, gap_s)] += 1
        self.sum_s += gap_s


class TokenCounts:
    """What is counted for every token, kept as plain numbers because Prometheus's objects take a lock.

    It must be registered before the counters, which it brings up to date when it is collected.
    """

    def __init__(self) -> None:
        self.unread: dict[tuple[Counter, ...], int] = {}  # what each of these counters has yet to add
        self._gaps: dict[str, Gaps] = {}

    def gaps_of(self, model: str) -> Gaps:
        return self._gaps.setdefault(model, Gaps())

    def collect(self) -> Iterator[Metric]:
        while self.unread:
            counters, tokens = self.unread.popitem()
            for counter in counters:
                counter.inc(tokens)
        family = HistogramMetricFamily(
            "forebay_inter_token_seconds", "Between a stream's tokens.", labels=["model"]
        )
        for model, gaps in self._gaps.items():
            buckets = zip(map(floatToGoString, _GAP_BUCKETS_S), accumulate(gaps.counts), strict=True)
            family.add_metric([model], list(buckets), gaps.sum_s)
        yield family
