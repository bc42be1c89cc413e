"""How many GPUs several models need together."""

from collections.abc import Sequence

from serve_app.cli.plan.proposal import Proposal
from serve_app.config.model import ModelSettings
from serve_app.core.gpus import Footprint
from serve_app.sizing.footprint import footprint
from serve_app.sizing.memory import GIB

_FULL = 1 + 1e-6


def describe_pool(proposals: Sequence[Proposal], min_replicas: int) -> list[str]:
    setup, models = proposals[0].setup, [ModelSettings.model_validate(each.entry) for each in proposals]
    needs = [footprint(model, int(setup.gpu.memory_gib * GIB), len(models) - 1) for model in models]
    width = max(len(model.name) for model in models) + 2
    lines = [f"{len(models)} models on the {setup.gpu.name}, calculated:"]
    lines += [
        f"  {model.name:<{width}}{need.share:.0%} of a GPU awake, {need.asleep_share:.0%} asleep"
        for model, need in zip(models, needs, strict=True)
    ]
    counts = {"with every model awake": _hosts(needs * max(min_replicas, 1), taking_turns=False)}
    if not min_replicas:
        counts["if they take turns, and each wakes in seconds"] = _hosts(needs, taking_turns=True)
        if min(counts.values()) > 1:
            counts["at the least, and some then wait for a cold start"] = 1
    lines += [f"  GPUs needed: {hosts * setup.gpus} {case}" for case, hosts in counts.items()]
    weights_gib = sum(need.weight_bytes for need in needs) / GIB
    return [*lines, f"  Host memory: {weights_gib:.1f} GiB keeps the weights of all while they sleep"]


def _hosts(needs: Sequence[Footprint], *, taking_turns: bool) -> int:
    """Each model goes, the largest first, to the first host that has room."""

    def fit(together: list[Footprint]) -> bool:
        if not taking_turns:
            return sum(each.share for each in together) <= _FULL
        asleep = sum(each.asleep_share for each in together)
        return all(asleep - each.asleep_share + each.share <= _FULL for each in together)

    hosts: list[list[Footprint]] = []
    for need in sorted(needs, key=lambda need: -need.share):
        if (host := next((host for host in hosts if fit([*host, need])), None)) is None:
            hosts.append(host := [])
        host.append(need)
    return len(hosts)
