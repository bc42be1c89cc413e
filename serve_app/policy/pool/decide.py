"""The decision: put away what is not wanted, serve who waits, prepare for what comes, and count hosts."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from serve_app.policy.pool import Decision, Model, Snapshot
from serve_app.policy.pool.moves import Move, Moves
from serve_app.policy.pool.plan import ACTIVE, DORMANT, SLACK, Plan, Replica, Room

PATIENCE_S = 60.0  # a model whose work has not moved for this long takes a GPU, whatever that costs
_SIGNAL_S = 0.5  # what a first token takes beyond the swap
_PAUSE_COST = 1.0  # pausing a worker's replies is as bad as this many late requests
_MARGIN = 2.0  # how much more a replica must be worth than those that it displaces


class Need(NamedTuple):
    """One more replica. The most pressing are served first."""

    pressure: float  # infinite where it is owed
    stalled_s: float
    model: Model
    reason: str


def decide(snapshot: Snapshot) -> Decision:
    return _Deciding(snapshot).decision()


class _Deciding:
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot, self._now_s = snapshot, snapshot.now_s
        self._plan = Plan(snapshot)
        self._moves = Moves(self._plan)
        self._crowded = _is_crowded(snapshot)
        self._unmet = defaultdict[str, float](float)  # the shares that found no room, by group

    def decision(self) -> Decision:
        plan = self._plan
        for replicas in plan.replicas.values():
            if replicas:
                self._put_away(replicas[0].model, replicas)
        needs = [need for model in self._snapshot.models for need in self._needs(model)]
        needs.sort(key=lambda need: (-need.pressure, -need.stalled_s, -need.model.fits[0].share))
        refused = set()
        for need in needs:
            if need.model.name in refused or not self._meet(need):
                refused.add(need.model.name)
                group, share, _ = need.model.fits[0]
                if need.pressure or need.model.wanted or not (plan.rooms[group] or self._unmet[group]):
                    self._unmet[group] += share
        for model in self._snapshot.models:
            self._roll(model)
        for room in [room for rooms in plan.rooms.values() for room in rooms]:
            if self._is_unused(room):
                plan.release(room, "No model on its host is in use, so the node may go.")
            elif self._crowded and not room.closed:
                self._free_ahead(room)
        return Decision(plan.actions, self._count_hosts(), plan.released)

    def _put_away(self, model: Model, replicas: list[Replica]) -> None:
        """Drain what is beyond the wanted number, and end the drains that are over."""
        plan, wanted = self._plan, _wanted(model)
        keeps = self._crowded and bool(self._snapshot.groups.get(replicas[0].room.group))
        active = [each for each in replicas if each.state in ACTIVE]
        if len(active) > 1:
            active.sort(key=self._keep_first)
        for replica in active[: model.min_replicas]:
            replica.pinned = True
        serving = sum(each.state != "starting" for each in active)
        for place, replica in enumerate(active):
            if replica.state == "starting":
                # In a crowded pool it goes on, since a sleeper is worth the rest of its start.
                needless = place >= wanted and not any(each.outdated for each in active)
                if replica.outdated or (needless and not keeps):
                    replica.pinned = False
                    plan.stop(replica, _why_unwanted(replica, wanted))
            elif place >= wanted and replica.state == "awake" and serving > wanted:
                plan.drain(replica, _why_unwanted(replica, wanted))
        for replica in replicas:
            worker = replica.worker
            if replica.state == "asleep":
                if replica.outdated or not (keeps or len(active) < wanted):
                    plan.stop(replica, _why_unwanted(replica, wanted))
            elif worker.state == "draining":
                if not replica.outdated and len(active) < wanted:
                    active.append(replica)
                    plan.wake(replica, f"{model.name} needs the replica again.")
                elif not worker.running or self._now_s - worker.since_s >= worker.drain_s:
                    put = self._sleep if keeps and replica.can_sleep else plan.stop
                    put(replica, _why_unwanted(replica, wanted))

    def _keep_first(self, replica: Replica) -> tuple[bool, bool, float, float, int]:
        rivals = (each for each in replica.room.replicas if each.state in DORMANT)
        in_the_way = sum(map(self._moves.worth, rivals))
        worker = replica.worker
        return replica.state == "starting", replica.outdated, in_the_way, -worker.cache_worth, -worker.running

    def _needs(self, model: Model) -> Iterator[Need]:
        if not (wanted := _wanted(model)):
            return
        replicas, demand, name = self._plan.replicas[model.name], model.traffic.demand, model.name
        active = [each for each in replicas if each.state in ACTIVE]
        # The replacement of an outdated replica that drains waits for its GPU.
        have = len(active) + sum(each.state == "draining" for each in replicas)
        if (demand.queued or demand.preemptible) and all(each.state == "starting" for each in active):
            asleep_since_s = max((each.worker.since_s for each in replicas), default=-math.inf)
            stalled_s = model.traffic.stalled_s(self._now_s, asleep_since_s)
            is_owed = stalled_s >= PATIENCE_S or have < model.min_replicas
            # The longer it waits, the more it may cost.
            pressure = math.inf if is_owed else (demand.queued or 0.1) / (1 - stalled_s / PATIENCE_S)
            work = f"{demand.queued} in its queue" if demand.queued else "low-priority work"
            waited = f", and has waited {stalled_s:.0f} s" if stalled_s >= 1 else ""
            yield Need(pressure, stalled_s, model, f"{name} has {work}{waited}")
            have = max(have, 1)
        for nth in range(have + 1, wanted + 1):
            if nth <= model.min_replicas:
                yield Need(math.inf, 0, model, f"{name} has min_replicas: {model.min_replicas}")
            elif nth == 1 and model.trial:
                yield Need(0, 0, model, f"{name} is tried once, to see that it starts")
            else:
                yield Need(0, self._moves.marginal_rate(model, nth), model, f"{name} is scaling to {wanted}")

    def _meet(self, need: Need) -> bool:
        model, moves = need.model, self._moves
        active = [each for each in self._plan.replicas[model.name] if each.state in ACTIVE]
        wakes = moves.wakes(model)
        ready = [move for move in wakes if move.sleeper and move.sleeper.state == "asleep"]
        if move := self._choose(need, ready, len(active)):
            return self._make(move, model, need.reason)
        if len(active) >= _wanted(model):
            return self._reserve(need, wakes) or True  # it is starting
        if need.pressure and active and len(active) >= model.min_replicas:
            return True
        # A wake that is not worth it yet will be sooner than a start is over.
        displacing = model.may_start and not wakes and bool(need.pressure or active or model.trial)
        starts = [move for move in moves.starts(model, displacing) if displacing or not move.displaced]
        if move := self._choose(need, starts, len(active)):
            return self._make(move, model, need.reason)
        return self._reserve(need, wakes or starts)

    def _choose(self, need: Need, moves: list[Move], active: int) -> Move | None:
        worthwhile = (move for move in moves if not move.blocked and self._pays(need, move, active))
        return min(worthwhile, key=lambda move: (move.interrupts, move.loss), default=None)

    def _pays(self, need: Need, move: Move, active: int) -> bool:
        model, traffic = need.model, need.model.traffic
        wait_s = traffic.oldest_wait_s(self._now_s)
        # Half of the target is for short replies to finish in, and half for all that cannot be foreseen.
        is_due = max(wait_s, need.stalled_s if need.pressure else 0) + move.ready_s > model.first_token_s / 2
        if need.pressure == math.inf:
            return True
        if move.interrupts and not (is_due and traffic.demand.queued):
            return False
        if need.pressure:
            in_time = wait_s and wait_s + move.ready_s <= model.first_token_s
            pause = _PAUSE_COST * (move.interrupts and not in_time)
            coming = traffic.rate(self._now_s) * move.ready_s
            return need.pressure + coming > move.loss + pause
        if not active and model.trial:
            return move.loss < 1  # it is then likely to end before anyone needs the GPU
        if not active:
            return not (move.displaced or move.slept or move.stopped)
        return self._moves.marginal_rate(model, active + 1) >= _MARGIN * move.displaced

    def _reserve(self, need: Need, moves: list[Move]) -> bool:
        """What is owed to a model goes to no other while the turns there run out."""
        if need.pressure == math.inf and moves:
            move = min(moves, key=lambda move: move.loss)
            for room in [move.room] if move.room else move.vacated:
                room.closed = True
        return False

    def _make(self, move: Move, model: Model, reason: str) -> bool:
        plan, why = self._plan, f"{reason}, and takes its place."
        for replica in move.stopped:
            plan.stop(replica, why)
        for replica in move.slept:
            if replica.state != "stopping":
                self._sleep(replica, why, move.sleeper)
        for vacated in move.vacated:
            plan.release(vacated, f"{reason}, and needs these GPUs for a host of another kind.")
        if move.sleeper:
            plan.wake(move.sleeper, f"{reason}.")
            return True
        room = move.room or plan.add_room(move.fit.group, move.node)
        if room.host and model.may_start:
            self._free_memory(
                room.node, model.process_bytes, math.inf, f"{reason}, and host memory is short."
            )
        plan.start(model, move.fit, room, f"{reason}.")
        return True

    def _sleep(self, replica: Replica, reason: str, waking: Replica | None = None) -> None:
        """With its weights if host memory allows, or else without, or else it stops."""
        model, node = replica.model, replica.room.node
        worth = self._moves.worth(replica) * model.reload_s / model.start_s
        why = f"Host memory is short, and {model.name} is in more use."
        if self._free_memory(node, model.weights_bytes, worth, why, waking):
            self._plan.sleep(replica, reason, keep_weights=True)
        elif self._plan.free_bytes[node] >= 0:
            self._plan.sleep(replica, f"{reason[:-1]}; host memory has no room for its weights.", False)
        else:
            self._plan.stop(replica, f"{reason[:-1]}; host memory has no room for it to sleep.")

    def _free_memory(
        self, node: str, size_bytes: int, worth: float, reason: str, waking: Replica | None = None
    ) -> bool:
        """Stop the node's sleepers that are worth less than `worth`, if that frees enough."""
        plan = self._plan
        if (short := size_bytes - plan.free_bytes[node]) <= 0:
            return True
        rooms = (room for rooms in plan.rooms.values() for room in rooms if room.node == node)
        sleepers = [each for room in rooms for each in room.replicas if each.state == "asleep"]
        chosen = []
        for sleeper in sorted(sleepers, key=self._moves.worth):
            model = sleeper.model
            if sleeper is waking or model.traffic.demand.queued:
                continue
            if (worth := worth - self._moves.worth(sleeper)) < 0:
                break
            chosen.append(sleeper)
            short -= model.process_bytes + model.weights_bytes * sleeper.worker.has_weights
            if short <= 0:
                for each in chosen:
                    plan.stop(each, reason)
                return True
        return False

    def _roll(self, model: Model) -> None:
        """Replace outdated replicas one at a time: the new one first where there is room."""
        replicas = self._plan.replicas[model.name]
        old = [each for each in replicas if each.outdated and each.state == "awake"]
        if not old or not model.may_start or any(each.state not in ("awake", "asleep") for each in replicas):
            return
        reason = f"{model.name} " + ("must leave its host" if old[0].room.leaving else "has a new version")
        starts = (move for move in self._moves.starts(model, True) if not (move.blocked or move.interrupts))
        move = min(starts, key=lambda move: move.loss, default=None)
        if move and move.displaced <= self._moves.worth(old[0]):
            self._make(move, model, reason)
        else:
            self._plan.drain(max(old, key=self._keep_first), f"{reason}, and no other GPU is free for it.")

    def _free_ahead(self, room: Room) -> None:
        """Put an idle worker to sleep now, where a sleeper could not wait for that within its target."""
        for replica in room.replicas:
            model = replica.model
            if replica.state != "awake" or replica.worker.running or replica.pinned or not replica.can_sleep:
                continue
            helped = [
                each
                for each in room.replicas
                if each.state == "asleep"
                and room.free < each.worker.share - each.share - SLACK <= room.free + replica.share
                and 0 <= each.model.first_token_s - _SIGNAL_S - each.wake_s < model.sleep_s
            ]
            if not helped or model.traffic.demand.queued or model.traffic.demand.preemptible:
                continue
            theirs, own = sum(map(self._moves.worth, helped)), self._moves.worth(replica)
            spare_s = model.first_token_s - _SIGNAL_S - model.wake_s
            fits = self._plan.free_bytes[room.node] >= model.weights_bytes
            # Its own next request is late if it comes early in the sleep, or if a wake takes too long.
            late = min((model.sleep_s - spare_s) * (own + theirs), 1) if fits and spare_s >= 0 else 1
            if theirs > own * max(late, 1 / _MARGIN):
                likeliest = max(helped, key=self._moves.worth).model.name
                self._sleep(replica, f"It is idle, and {likeliest} can only wake in time on a free GPU.")

    def _is_unused(self, room: Room) -> bool:
        if not room.replicas:
            return True
        if not self._snapshot.elastic or any(each.state != "asleep" for each in room.replicas):
            return False
        return all(
            sum(other.state in ACTIVE for other in self._plan.replicas[each.model.name])
            >= _wanted(each.model)
            for each in room.replicas
        )

    def _count_hosts(self) -> dict[str, int]:
        """Those beyond the GPUs at hand make Serve ask for nodes."""
        rooms, groups = self._plan.rooms, self._snapshot.groups
        # A host that waits for a node would take the GPUs that were just cleared for another group's.
        expected = {name for name, each in rooms.items() if groups.get(name) and each and not each[-1].host}
        most = math.inf if self._snapshot.elastic else 1
        return {
            group: len(each) + (0 if expected - {group} else math.ceil(min(self._unmet[group] - SLACK, most)))
            for group, each in rooms.items()
        }


def _wanted(model: Model) -> int:
    demand = model.traffic.demand
    return max(
        model.wanted, model.min_replicas, 1 if demand.queued or demand.preemptible or model.trial else 0
    )


def _why_unwanted(replica: Replica, wanted: int) -> str:
    name = replica.model.name
    if not replica.model.fits:
        return f"{name} is no longer in the config."
    if replica.outdated:
        return "Its host is going away." if replica.room.leaving else f"{name} has a new version."
    return f"{name} is scaling to {wanted}."


def _is_crowded(snapshot: Snapshot) -> bool:
    """Whether the models could not all be awake at once. Only then is a sleeper worth keeping."""
    groups = snapshot.groups
    gpus = sum(node.free_gpus for node in snapshot.nodes.values())
    gpus += sum(groups.get(host.group, 0) for host in snapshot.hosts)
    asked = ((each.wanted or 1) * each.fits[0].share * groups[each.fits[0].group] for each in snapshot.models)
    return sum(asked) > gpus + SLACK
