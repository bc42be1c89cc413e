"""The two simple ways to put many models on few GPUs, as policies for the same simulated cluster."""

from collections.abc import Mapping

from load.scaling.pool.serving import Serving
from serve_app.policy.pool import Decision, Model, Snapshot
from serve_app.policy.pool.plan import ACTIVE, DORMANT, SLACK, Plan, Replica, Room

_WHY = "It is the baseline's rule."


class ScaleToZero:
    """A replica keeps its GPUs until its autoscaler lets it go. Others wait for them in order."""

    def __init__(self) -> None:
        self._waiting: dict[tuple[str, int], Model] = {}  # the oldest first

    def __call__(self, snapshot: Snapshot) -> Decision:
        plan = Plan(snapshot)
        missing: dict[tuple[str, int], Model] = {}
        for model in snapshot.models:
            if (replicas := plan.replicas[model.name]) or model.wanted:
                active = _put_away(plan, model, replicas, sleep=False)
                missing |= {(model.name, nth): model for nth in range(active, model.wanted)}
        self._waiting = {key: model for key, model in self._waiting.items() if key in missing} | missing
        for model in self._waiting.values():
            if room := _empty_room(plan, model):
                plan.start(model, model.fits[0], room, _WHY)
        for room in [room for rooms in plan.rooms.values() for room in rooms if not room.replicas]:
            plan.release(room, _WHY)
        return _decision(plan)


class LeastRecentlyUsed:
    """A model with a queue drains those that were used longest ago, and takes their GPU once they sleep."""

    def __init__(self, serving: Mapping[str, Serving]) -> None:
        self._serving = serving
        self._claims: dict[str, str | None] = {}  # the host that each waiting model drains

    def __call__(self, snapshot: Snapshot) -> Decision:
        plan, waiting = Plan(snapshot), []
        for model in snapshot.models:
            if (replicas := plan.replicas[model.name]) and (model.traffic.demand.queued or len(replicas) > 1):
                _put_away(plan, model, [each for each in replicas if each.state in ACTIVE], sleep=True)
            if model.traffic.demand.queued and sum(each.state in ACTIVE for each in replicas) < model.wanted:
                waiting.append(model)
        waiting.sort(key=lambda model: -model.traffic.oldest_wait_s(snapshot.now_s))
        claims, self._claims = self._claims, {}
        for model in sorted(waiting, key=lambda model: model.name not in claims):
            if room := self._choose(plan, model, claims.get(model.name)):
                self._take(plan, model, room)
        for rooms in plan.rooms.values():
            for each in (each for room in rooms for each in room.replicas):
                if each.state == "draining" and not each.worker.running:
                    _sleep(plan, each)
        return _decision(plan)

    def _choose(self, plan: Plan, model: Model, claim: str | None) -> Room | None:
        """A sleeper can only wake on its own GPU. A further replica takes none that is busy."""
        own, rooms = plan.replicas[model.name], plan.rooms[model.fits[0].group]
        taken = {each.room for each in own if each.state not in DORMANT}
        rooms = [each.room for each in own if each.state in DORMANT] or rooms
        if not any(each.state in DORMANT for each in own) and (room := _empty_room(plan, model)):
            return room
        if not rooms:
            self._clear_a_node(plan, model)
        if any(each.state in ACTIVE for each in own):
            rooms = [room for room in rooms if not any(each.worker.running for each in room.replicas)]
        rooms = [room for room in rooms if room.host and not room.closed and room not in taken]
        return min(rooms, key=lambda room: (room.host != claim, self._used_s(room)), default=None)

    def _take(self, plan: Plan, model: Model, room: Room) -> None:
        room.closed, self._claims[model.name] = True, room.host
        sleeper = next((each for each in room.replicas if each.model is model), None)
        short = model.fits[0].share - (sleeper.share if sleeper else 0) - room.free - SLACK
        others = sorted((each for each in room.replicas if each is not sleeper), key=self._awake_then_oldest)
        for victim in others:
            if short <= 0:
                break
            short -= victim.share - (victim.worker.residue if victim.state not in DORMANT else 0)
            if victim.state in DORMANT:
                plan.stop(victim, _WHY)
            elif victim.state == "awake" and victim.worker.running:
                plan.drain(victim, _WHY)
            elif victim.state in ("awake", "draining") and not victim.worker.running:
                _sleep(plan, victim)
        if room.free >= model.fits[0].share - (sleeper.share if sleeper else 0) - SLACK:
            if sleeper is None:
                plan.start(model, model.fits[0], room, _WHY)
            elif sleeper.state == "asleep":
                plan.wake(sleeper, _WHY)

    def _clear_a_node(self, plan: Plan, model: Model) -> None:
        """For a model whose group has no host, once that node's workers are idle."""
        rooms = [room for rooms in plan.rooms.values() for room in rooms]
        busy = {room.node for room in rooms if not all(map(self._is_idle, room.replicas)) or not room.host}
        for room in sorted((room for room in rooms if room.node not in busy), key=self._used_s):
            if max(plan.free_gpus.values()) < float(model.fits[0].group):
                plan.release(room, _WHY)
        if cleared := _empty_room(plan, model):
            plan.start(model, model.fits[0], cleared, _WHY)

    def _is_idle(self, replica: Replica) -> bool:
        return replica.state in ("awake", "asleep") and not replica.worker.running

    def _awake_then_oldest(self, replica: Replica) -> tuple[bool, float]:
        return replica.state in DORMANT, self._serving[replica.model.name].used_s

    def _used_s(self, room: Room) -> float:
        awake = (each for each in room.replicas if each.state not in DORMANT)
        return max((self._serving[each.model.name].used_s for each in awake), default=-1e18)


def _put_away(plan: Plan, model: Model, replicas: list[Replica], sleep: bool) -> int:
    """Drain the newest of those that the autoscaler no longer wants. Returns how many stay."""
    active = [each for each in replicas if each.state in ACTIVE]
    for each in active[max(model.wanted, sleep) :]:
        if each.state == "awake":
            plan.drain(each, _WHY)
        elif not sleep:
            plan.stop(each, _WHY)
    for each in replicas:
        is_over = not each.worker.running or plan.now_s - each.worker.since_s >= each.worker.drain_s
        if each.worker.state == "draining" and is_over:
            plan.stop(each, _WHY)
    return len(active)


def _sleep(plan: Plan, replica: Replica) -> None:
    if (free_bytes := plan.free_bytes[replica.room.node]) < 0:
        plan.stop(replica, _WHY)
    else:
        plan.sleep(replica, _WHY, keep_weights=free_bytes >= replica.model.weights_bytes)


def _empty_room(plan: Plan, model: Model) -> Room | None:
    group = model.fits[0].group
    if room := next((room for room in plan.rooms[group] if room.free > 1 - SLACK and not room.closed), None):
        return room
    node = next((node for node, gpus in plan.free_gpus.items() if gpus >= float(group)), None)
    return None if node is None else plan.add_room(group, node)


def _decision(plan: Plan) -> Decision:
    return Decision(plan.actions, {group: len(rooms) for group, rooms in plan.rooms.items()}, plan.released)
