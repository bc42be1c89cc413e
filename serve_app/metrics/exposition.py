"""The cluster's counters and status in Prometheus's text format.

It is written in pieces, so that the streams on the same event loop go on between them.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate, islice
from math import inf
from typing import get_args

from serve_app.core.status import MissCause, ModelStatus, ReplicaStatus, Status
from serve_app.metrics.recorder import Counter, Family, Recorder
from serve_app.metrics.totals import Totals, total

_LINES_AT_ONCE = 256


def _replicas_in(*states: str) -> Callable[[ModelStatus], float]:
    return lambda model: sum(replica.state in states for replica in model.replicas)


def _of_target(name: str) -> Callable[[ModelStatus], float | None]:
    return lambda model: getattr(model.first_token, name, None)


_OF_MODELS: list[tuple[str, str, Callable[[ModelStatus], float | None]]] = [
    ("tokens_per_second", "Generated tokens a second, over the last 10 s.", lambda m: m.tokens_per_second),
    ("queue_depth", "Requests waiting in the gateways.", lambda m: m.queued),
    ("running_requests", "Requests running on replicas.", lambda m: m.running),
    ("replicas", "Replicas that take requests.", _replicas_in("running")),
    ("replicas_starting", "Replicas ordered and not yet ready.", _replicas_in("starting", "waking")),
    ("replicas_asleep", "Replicas that have given up their GPU.", _replicas_in("asleep")),
    ("replicas_target", "Replicas that the autoscaler wants.", lambda m: m.target_replicas),
    ("replicas_max", "The most replicas allowed.", lambda m: m.max_replicas),
    ("first_token_target_seconds", "A later first token is a miss.", _of_target("first_token_s")),
    ("first_token_miss_target_ratio", "The share of first tokens that may miss.", _of_target("miss_share")),
    ("first_token_miss_ratio", "The share that did, over 24 hours.", _of_target("actual_miss_share")),
]
_OF_REPLICAS: list[tuple[str, str, Callable[[ReplicaStatus], float]]] = [
    ("tokens_per_second", "Over the last 10 s.", lambda r: r.tokens_per_second),
    ("kv_cache_usage_ratio", "KV cache in use.", lambda r: r.kv_used_tokens / max(r.kv_tokens, 1)),
    ("prefix_cache_hit_tokens_total", "Prompt tokens found.", lambda r: r.prefix_hit_tokens),
    ("prefix_cache_queried_tokens_total", "Prompt tokens looked up.", lambda r: r.prefix_queried_tokens),
    ("prefix_cache_loaded_tokens_total", "Prompt tokens loaded.", lambda r: r.prefix_loaded_tokens),
    ("engine_preemptions_total", "Requests paused for lack of KV cache.", lambda r: r.engine_preemptions),
    ("draft_tokens_total", "Tokens that speculative decoding proposed.", lambda r: r.draft_tokens),
    ("accepted_draft_tokens_total", "Proposed tokens that were kept.", lambda r: r.accepted_draft_tokens),
    ("adapter_loads_total", "Adapters read from disk.", lambda r: r.adapter_loads),
]


def render(recorder: Recorder, totals: Totals, status: Status) -> Iterator[bytes]:
    """`recorder` gives only the names and meanings."""
    totals = totals.copy()  # heartbeats go on too
    families = [_counted(family, totals) for family in recorder.families.values()]
    for lines in (*families, _of_models(status), _of_replicas(status), _of_hosts(status)):
        while piece := "".join(islice(lines, _LINES_AT_ONCE)):
            yield piece.encode()


def _counted(family: Family[Counter], totals: Totals) -> Iterator[str]:
    name, bounds = family.name, list(map(_number, family.buckets))
    yield _heading(name, family.meaning, "histogram" if bounds else "counter")
    for series in [each for each in totals if each[0] == name]:
        *counts, value = total(totals[series])
        labels = list(zip(family.label_names, series[1:], strict=True))
        if not bounds:
            yield _line(name, labels, value)
            continue
        for bound, count in zip(bounds, accumulate(counts), strict=True):
            yield _line(f"{name}_bucket", [*labels, ("le", bound)], count)
        yield _line(f"{name}_count", labels, sum(counts)) + _line(f"{name}_sum", labels, value)


def _of_models(status: Status) -> Iterator[str]:
    for name, meaning, read in _OF_MODELS:
        yield _heading(name := f"forebay_{name}", meaning)
        for model in status.models:
            if (value := read(model)) is not None:
                yield _line(name, [("model", model.name)], value)
    name = "forebay_first_token_target_unreachable"
    yield _heading(name, "1 for the cause, when no fleet within the bounds could have met the target.")
    for model in status.models:
        for cause in get_args(MissCause) if model.first_token else ():
            is_it = getattr(model.first_token, "cause", None) == cause
            yield _line(name, [("model", model.name), ("cause", cause)], int(is_it))


def _of_replicas(status: Status) -> Iterator[str]:
    for name, meaning, read in _OF_REPLICAS:
        name = f"forebay_replica_{name}"
        yield _heading(name, meaning, "counter" if name.endswith("_total") else "gauge")
        for model in status.models:
            for replica in model.replicas:
                if replica.state != "starting":
                    yield _line(name, [("model", model.name), ("replica", replica.id)], read(replica))


def _of_hosts(status: Status) -> Iterator[str]:
    name = "forebay_replica_gpu_memory_ratio"
    yield _heading(name, "The share of each of its host's GPUs that a replica holds.")
    for host in status.hosts:
        place = [("host", host.id), ("node", host.node or ""), ("gpu", ",".join(host.gpu_ids))]
        for each in host.workers:
            labels = [("model", each.model), ("replica", each.id)]
            yield _line(name, [*place, *labels, ("state", each.state)], each.share)


def _heading(name: str, meaning: str, kind: str = "gauge") -> str:
    return f"# HELP {name} {meaning}\n# TYPE {name} {kind}\n"


def _line(name: str, labels: Iterable[tuple[str, str]], value: float) -> str:
    written = ",".join([f'{label}="{_escaped(text)}"' for label, text in sorted(labels)])
    return f"{name}{{{written}}} {_number(value)}\n"


def _number(value: float) -> str:
    return "+Inf" if value == inf else repr(float(value))


def _escaped(text: str) -> str:
    return text.replace("\\", r"\\").replace("\n", r"\n").replace('"', r"\"")
