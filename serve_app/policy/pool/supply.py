"""Which groups' hosts cannot be had. No cloud says so, and so it is told by the orders that stay open."""

from collections import Counter, deque

from serve_app.policy.pool import Decision, Snapshot

_LEAST_PATIENCE_S = 60.0  # for a node, until some have shown how long they take
_PATIENCE = 1.5  # times what the quickest of the last few took
_LONGEST_START_S = 600.0  # a node that took longer was waiting for a machine, not starting
_REMEMBERED_S = 600.0  # for how long a shortage counts after its last open order


class Supply:
    def __init__(self) -> None:
        self.short: frozenset[str] = frozenset()  # for the next snapshot
        self._hosts: dict[str, str] = {}  # the group of each one that was to stay
        self._ordered_s: dict[str, float] = {}  # by group, since when an order has been open
        self._overdue_s: dict[str, float] = {}  # by group, when one last was overdue
        self._took_s: deque[float] = deque(maxlen=5)

    def observe(self, snapshot: Snapshot, decision: Decision) -> None:
        """Call it after each decision."""
        now_s, earlier = snapshot.now_s, self._hosts
        self._hosts = {host.id: host.group for host in snapshot.hosts if not host.leaving}
        lost = {earlier[id] for id in earlier.keys() - self._hosts.keys()}
        came = {self._hosts[id] for id in self._hosts.keys() - earlier.keys()}
        for id in decision.release:
            self._hosts.pop(id, None)
        had = Counter(host.group for host in snapshot.hosts if host.id not in decision.release)
        ordered_s, self._ordered_s = self._ordered_s, {}
        patience_s = max(_PATIENCE * min(self._took_s, default=0), _LEAST_PATIENCE_S)
        for group, wanted in decision.hosts.items():
            if wanted > had[group]:
                self._ordered_s[group] = since_s = ordered_s.get(group, now_s)
                # A cloud takes a spot machine back because it has run out of them.
                if now_s - since_s >= patience_s or (group in lost and group in snapshot.spot):
                    # The other spot types may be as scarce, so the wait for them does not come on top.
                    for each in () if group in self._overdue_s else _spot_after(group, snapshot):
                        self._overdue_s[each] = now_s
                    self._overdue_s[group] = now_s
            elif group in came:
                self._overdue_s.pop(group, None)
                # One that came much sooner found a node that was up already.
                took_s = now_s - ordered_s.get(group, now_s)
                if _LEAST_PATIENCE_S / 2 < took_s < _LONGEST_START_S:
                    self._took_s.append(took_s)
        self._overdue_s = {
            group: at_s for group, at_s in self._overdue_s.items() if now_s - at_s < _REMEMBERED_S
        }
        self.short = frozenset(self._overdue_s)


def _spot_after(group: str, snapshot: Snapshot) -> set[str]:
    """The spot groups that some model falls back to from this one."""
    orders = ([fit.group for fit in model.fits] for model in snapshot.models)
    later = (each for order in orders if group in order for each in order[order.index(group) :])
    return {each for each in later if each in snapshot.spot}
