"""How many GPUs several models need together."""

from collections.abc import Sequence

from serve_app.cli.plan.proposal import Proposal
from serve_app.config.model import ModelSettings
from serve_app.sizing.footprint import footprint, hosts_needed
from serve_app.sizing.memory import GIB


def describe_pool(proposals: Sequence[Proposal], min_replicas: int) -> list[str]:
    setup, models = proposals[0].setup, [ModelSettings.model_validate(each.entry) for each in proposals]
    needs = [footprint(model, int(setup.gpu.memory_gib * GIB), len(models) - 1) for model in models]
    width = max(len(model.name) for model in models) + 2
    lines = [f"{len(models)} models on the {setup.gpu.name}, calculated:"]
    lines += [
        f"  {model.name:<{width}}{need.share:.0%} of a GPU awake, {need.asleep_share:.0%} asleep"
        for model, need in zip(models, needs, strict=True)
    ]
    counts = {"with every model awake": hosts_needed([(need, max(min_replicas, 1)) for need in needs])}
    if not min_replicas:
        in_turns = hosts_needed([(need, 1) for need in needs], taking_turns=True)
        counts["if they take turns, and each wakes in seconds"] = in_turns
        if min(counts.values()) > 1:
            counts["at the least, and some then wait for a cold start"] = 1
    lines += [f"  GPUs needed: {hosts * setup.gpus} {case}" for case, hosts in counts.items()]
    weights_gib = sum(need.weight_bytes for need in needs) / GIB
    return [*lines, f"  Host memory: {weights_gib:.1f} GiB keeps the weights of all while they sleep"]
