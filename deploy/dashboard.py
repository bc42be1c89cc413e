"""The Grafana dashboard, as a table of panels."""

import json
from typing import Any

_MODEL = '{job="$job",model=~"$model"}'
_SOURCE = {"type": "prometheus", "uid": "${datasource}"}


def _now(metric: str, by: str = "model") -> str:
    return f"sum by ({by}) (forebay_{metric}{_MODEL})"


def _rate(metric: str, by: str = "model") -> str:
    return f"sum by ({by}) (rate(forebay_{metric}{_MODEL}[$__rate_interval]))"


def _quantiles(metric: str) -> dict[str, str]:
    buckets = _rate(f"{metric}_bucket", "model, le")
    return {f"{{{{model}}}} p{rank}": f"histogram_quantile({rank / 100}, {buckets})" for rank in (50, 95, 99)}


# Title, Grafana's unit, and each query by its legend.
_PANELS: list[tuple[str, str, dict[str, str]]] = [
    (
        "Tokens a second",
        "short",
        {
            "{{model}} generated": _rate("generated_tokens_total"),
            "{{model}} prompt": _rate("prompt_tokens_total"),
        },
    ),
    (
        "Queue depth",
        "short",
        {"{{model}} queued": _now("queue_depth"), "{{model}} running": _now("running_requests")},
    ),
    (
        "Replicas",
        "short",
        {
            "{{model}} running": _now("replicas"),
            "{{model}} starting": _now("replicas_starting"),
            "{{model}} asleep": _now("replicas_asleep"),
            "{{model}} target": _now("replicas_target"),
            "{{model}} most allowed": _now("replicas_max"),
        },
    ),
    ("Time to first token", "s", _quantiles("time_to_first_token_seconds")),
    ("Time between tokens", "s", _quantiles("inter_token_seconds")),
    ("Time in the queue", "s", _quantiles("queue_wait_seconds")),
    ("KV cache in use", "percentunit", {"{{replica}}": _now("replica_kv_cache_usage_ratio", "replica")}),
    ("Tokens a second, by replica", "short", {"{{replica}}": _now("replica_tokens_per_second", "replica")}),
    (
        "Prompt tokens found in the prefix cache",
        "percentunit",
        {
            "{{model}}": _rate("replica_prefix_cache_hit_tokens_total")
            + f" / {_rate('replica_prefix_cache_queried_tokens_total')}"
        },
    ),
    (
        "Draft tokens accepted",
        "percentunit",
        {
            "{{model}}": _rate("replica_accepted_draft_tokens_total")
            + f" / clamp_min({_rate('replica_draft_tokens_total')}, 1e-9)"
        },
    ),
    ("Preemptions in the engine", "short", {"{{model}}": _rate("replica_engine_preemptions_total")}),
    (
        "GPU memory, by model",
        "percentunit",
        {"{{host}} {{model}} {{state}}": _now("replica_gpu_memory_ratio", "host, model, state")},
    ),
    ("Swaps a minute", "short", {"{{model}} {{action}}": f"60 * {_rate('swaps_total', 'model, action')}"}),
    ("Migrations a minute", "short", {"{{cause}}": f"60 * {_rate('resumes_total', 'cause')}"}),
    ("Requests, by outcome", "reqps", {"{{outcome}}": _rate("requests_total", "outcome")}),
    ("Tokens a second, by key", "short", {"{{key}}": _rate("key_tokens_total", "key")}),
]


def render() -> str:
    def choice(name: str, query: str, **more: Any) -> dict[str, Any]:
        return {"name": name, "type": "query", "datasource": _SOURCE, "query": query, "refresh": 2, **more}

    variables = [
        {"name": "datasource", "type": "datasource", "query": "prometheus"},
        choice("job", "label_values(forebay_replicas, job)"),
        choice("model", 'label_values(forebay_replicas{job="$job"}, model)', multi=True, includeAll=True),
    ]
    dashboard = {
        "title": "Forebay",
        "uid": "forebay",
        "schemaVersion": 39,
        "refresh": "15s",
        "graphTooltip": 1,
        "time": {"from": "now-1h", "to": "now"},
        "templating": {"list": variables},
        "panels": [_panel(index, *panel) for index, panel in enumerate(_PANELS)],
    }
    return json.dumps(dashboard, indent=1) + "\n"


def _panel(index: int, title: str, unit: str, queries: dict[str, str]) -> dict[str, Any]:
    return {
        "id": index + 1,
        "type": "timeseries",
        "title": title,
        "datasource": _SOURCE,
        "gridPos": {"x": index % 3 * 8, "y": index // 3 * 8, "w": 8, "h": 8},
        "fieldConfig": {"defaults": {"unit": unit, "min": 0}, "overrides": []},
        "targets": [
            {"refId": chr(ord("A") + number), "expr": query, "legendFormat": legend}
            for number, (legend, query) in enumerate(queries.items())
        ],
    }
