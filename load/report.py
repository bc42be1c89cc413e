"""Turns a run's replies into figures."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from load.fleet import Sample, replica_seconds
from load.reply import Reply

_MOST_POINTS = 600


class Slo(NamedTuple):
    first_token_s: float
    token_s: float  # a request's mean time between tokens

    def met_by(self, reply: Reply) -> bool:
        # A reply can be all special tokens, which have no text.
        wait_s = min(reply.first_token_s, reply.ended_at - reply.sent_at)
        return reply.outcome == "ok" and wait_s <= self.first_token_s and reply.mean_token_s <= self.token_s


def span(replies: Sequence[Reply]) -> tuple[float, float]:
    return min(reply.sent_at for reply in replies), max(reply.ended_at for reply in replies)


def tokens_per_second(replies: Sequence[Reply]) -> float:
    """From the first request's start to the last one's end."""
    start, end = span(replies)
    return sum(reply.tokens for reply in replies) / (end - start)


def computed_share(replies: Sequence[Reply]) -> float | None:
    """Of the input tokens, those that the server did not find in its cache. None if it never says."""
    total = sum(reply.prompt_tokens or 0 for reply in replies)
    cached = [reply.cached_tokens for reply in replies if reply.cached_tokens is not None]
    return 1 - sum(cached) / total if cached and total else None


def summarize(replies: Sequence[Reply], samples: list[Sample], slo: Slo) -> dict[str, Any]:
    """A request that was refused or failed misses the SLO. One that this client left is not judged."""
    start, end = span(replies)
    judged = [reply for reply in replies if reply.outcome != "left"]
    errors = Counter(f"{reply.status} {reply.error}" for reply in replies if reply.error)
    return {
        "duration_s": end - start,
        "requests": len(replies),
        "outcomes": dict(Counter(reply.outcome for reply in replies)),
        "commonest_errors": dict(errors.most_common(3)),
        "requests_per_second": sum(reply.outcome == "ok" for reply in replies) / (end - start),
        "prompt_tokens": sum(reply.prompt_tokens or 0 for reply in replies),
        "computed_share": computed_share(replies),
        "tokens": sum(reply.tokens for reply in replies),
        "tokens_per_second": tokens_per_second(replies),
        "first_token_ms": percentiles_ms([reply.first_token_s for reply in replies if reply.frame_times]),
        "inter_token_ms": percentiles_ms(np.concatenate([np.diff(reply.frame_times) for reply in replies])),
        "slo": slo._asdict(),
        "within_slo": sum(map(slo.met_by, judged)) / len(judged) if judged else None,
        "replica_seconds": replica_seconds(samples, start, end) if samples else None,
        "timeline": _timeline(replies, start, end),
        "fleet": {
            "at_s": [round(sample.at - start, 2) for sample in samples],
            **{name: [getattr(sample, name) for sample in samples] for name in Sample._fields[1:]},
        },
    }


def percentiles_ms(seconds: Any) -> dict[str, float] | None:
    if not len(seconds):
        return None
    values = np.percentile(seconds, [50, 90, 99, 100]) * 1000
    return dict(zip(("p50", "p90", "p99", "max"), values.round(2).tolist(), strict=True))


def _timeline(replies: Sequence[Reply], start: float, end: float) -> dict[str, list[Any]]:
    steps = min(math.ceil(end - start), _MOST_POINTS)
    step_s = (end - start) / steps
    tokens = np.zeros(steps)
    waits_s: list[list[float]] = [[] for _ in range(steps)]
    for reply in replies:
        if reply.frame_times:
            places = np.minimum((np.asarray(reply.frame_times) - start) // step_s, steps - 1).astype(int)
            np.add.at(tokens, places, reply.tokens / len(places))
            waits_s[int((reply.sent_at - start) / step_s)].append(reply.first_token_s)
    return {
        "at_s": ((np.arange(steps) + 0.5) * step_s).round(2).tolist(),
        "tokens_per_second": (tokens / step_s).round(1).tolist(),
        "first_token_ms": [percentiles_ms(waits) for waits in waits_s],
    }
