"""What the cluster's nodes have left for more hosts."""

from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterable, Mapping
from typing import Literal, NamedTuple

from serve_app.protocol.hosts import Group, Place

_REMEMBERED_LOOKS = 30

Growth = Literal["never", "by hand", "on demand"]
"""How nodes join the cluster."""


class NodeResources(NamedTuple):
    total: Mapping[str, float]
    available: Mapping[str, float]
    spot: bool = False


class Nodes:
    def __init__(self) -> None:
        self.growth: Growth = "by hand"
        self.totals: dict[str, Mapping[str, float]] = {}
        self.leaving: Collection[str] = ()
        self.spot: set[str] = set()
        self._looks: dict[str, deque[tuple[float, float]]] = {}
        self._foreign: dict[str, tuple[float, float]] = {}  # the GPUs and CPUs that others hold

    def observe(self, nodes: Mapping[str, NodeResources], hosts: Iterable[Place], growth: Growth) -> None:
        """A host holds its GPUs for some seconds before it posts. So only what stays held is another's."""
        self.growth, self.totals = growth, {name: node.total for name, node in nodes.items()}
        self._looks = {name: self._looks.get(name, deque(maxlen=_REMEMBERED_LOOKS)) for name in nodes}
        self.spot = {name for name, node in nodes.items() if node.spot}
        ours = _held(hosts)
        for name, (total, available, _) in nodes.items():
            gpus, cpus = (
                max(total.get(key, 0) - available.get(key, 0) - ours[name][key], 0) for key in _KEYS
            )
            self._looks[name].append((gpus, cpus))
        self._foreign = {
            name: (min(gpus for gpus, _ in looks), min(cpus for _, cpus in looks))
            for name, looks in self._looks.items()
        }

    @property
    def gpus(self) -> float:
        """That this application could have."""
        return sum(total.get("GPU", 0) - self._foreign[name][0] for name, total in self.totals.items())

    def free(self, hosts: Iterable[Place]) -> dict[str, dict[str, float]]:
        """By node, the GPUs and CPUs that neither these hosts nor another application holds."""
        ours = _held(hosts)
        return {
            name: {
                key: max(total.get(key, 0) - foreign - ours[name][key], 0)
                for key, foreign in zip(_KEYS, self._foreign[name], strict=True)
            }
            for name, total in self.totals.items()
        }

    def takes(self, node: str, group: Group) -> bool:
        if node in self.leaving or group.spot not in (None, node in self.spot):
            return False
        return group.gpu is None or f"accelerator_type:{group.gpu}" in self.totals[node]

    def room_for(self, group: Group, free: Mapping[str, Mapping[str, float]]) -> float:
        """How many more of the group's hosts fit."""
        key, amount = ("GPU", group.node_gpus) if group.gpus else ("CPU", group.cpus)
        if not amount:
            return float("inf")
        parts = sorted(left.get(key, 0) // amount for node, left in free.items() if self.takes(node, group))
        # A host has at most one part on a node, so the roomiest nodes may have more than the rest can match.
        return min(sum(parts[: max(len(parts) - n, 0)]) // (group.nodes - n) for n in range(group.nodes))


_KEYS = ("GPU", "CPU")


def _held(hosts: Iterable[Place]) -> defaultdict[str, Counter[str]]:
    held: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for host in hosts:
        for node in host.nodes:
            held[node].update(GPU=host.group.node_gpus, CPU=host.group.cpus)
    return held
