"""Gateways' counters as plain data, so that they can be summed over the cluster and shown by any."""

from collections.abc import Iterable

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from serve_app.core.status import Status
from serve_app.metrics.recorder import Recorder

Series = tuple[str, str, tuple[tuple[str, str], ...]]  # family, sample name, labels
Samples = dict[Series, float]


def samples_of(recorder: Recorder) -> Samples:
    return {
        (family.name, sample.name, tuple(sample.labels.items())): sample.value
        for family in recorder.registry.collect()
        for sample in family.samples
        if not sample.name.endswith("_created")
    }


def add_rise(total: Samples, earlier: Samples, latest: Samples) -> None:
    """Add to the cluster's total what one gateway has counted between two posts."""
    for series, value in latest.items():
        if (before := earlier.get(series)) != value:
            total[series] = total.get(series, 0) + (value - (before or 0))
    for series in earlier.keys() - latest.keys():  # of an adapter that was removed
        total.pop(series, None)


def render(recorder: Recorder, samples: Samples, status: Status) -> bytes:
    """Prometheus's text format. `recorder` gives only the names and meanings."""
    counted = {
        each.name: Metric(each.name, each.documentation, each.type) for each in recorder.registry.collect()
    }
    for (family, name, labels), value in samples.items():
        if family in counted:
            counted[family].add_sample(name, dict(labels), value)

    class Cluster(Collector):
        def collect(self) -> Iterable[Metric]:
            return *counted.values(), *_model_gauges(status), *_replica_figures(status)

    return generate_latest(Cluster())


def _model_gauges(status: Status) -> Iterable[Metric]:
    families: dict[str, GaugeMetricFamily] = {}
    for model in status.models:
        states = [replica.state for replica in model.replicas]
        for name, meaning, value in (
            ("tokens_per_second", "Generated tokens a second, over the last 10 s.", model.tokens_per_second),
            ("queue_depth", "Requests waiting in the gateways.", model.queued),
            ("running_requests", "Requests running on replicas.", model.running),
            ("replicas", "Replicas that take requests.", states.count("running")),
            ("replicas_starting", "Replicas ordered and not yet ready.", states.count("starting")),
            ("replicas_target", "Replicas that the autoscaler wants.", model.target_replicas),
            ("replicas_max", "The most replicas allowed.", model.max_replicas),
        ):
            empty = GaugeMetricFamily(f"forebay_{name}", meaning, labels=["model"])
            families.setdefault(name, empty).add_metric([model.name], value)
    return families.values()


def _replica_figures(status: Status) -> Iterable[Metric]:
    labels = ["model", "replica"]
    rate = GaugeMetricFamily("forebay_replica_tokens_per_second", "Over the last 10 s.", labels=labels)
    usage = GaugeMetricFamily("forebay_replica_kv_cache_usage_ratio", "KV cache in use.", labels=labels)
    hits = CounterMetricFamily(
        "forebay_replica_prefix_cache_hit_tokens", "Prompt tokens found.", labels=labels
    )
    queries = CounterMetricFamily(
        "forebay_replica_prefix_cache_queried_tokens", "Prompt tokens looked up.", labels=labels
    )
    loads = CounterMetricFamily("forebay_replica_adapter_loads", "Adapters read from disk.", labels=labels)
    for model in status.models:
        for replica in model.replicas:
            if replica.state != "starting":
                values = [model.name, replica.id]
                rate.add_metric(values, replica.tokens_per_second)
                usage.add_metric(values, replica.kv_used_tokens / max(replica.kv_tokens, 1))
                hits.add_metric(values, replica.prefix_hit_tokens)
                queries.add_metric(values, replica.prefix_queried_tokens)
                loads.add_metric(values, replica.adapter_loads)
    return rate, usage, hits, queries, loads
