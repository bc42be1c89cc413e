"""Carries a move out, within the node's host memory."""

import math
from functools import partial

from serve_app.policy.pool import Model
from serve_app.policy.pool.moves import Move
from serve_app.policy.pool.plan import Plan, Replica
from serve_app.policy.pool.worth import lasting_worth

_STOP_COST = 6  # beside that of dropping the weights, as a start takes beside a reload


def make(plan: Plan, move: Move, model: Model, reason: str) -> None:
    """`reason` is a sentence without its end."""
    for replica in move.stopped:
        plan.stop(replica, f"{reason}, and needs its memory.")
    for replica in move.slept:
        put_to_sleep(plan, replica, f"{reason}, and takes its place", move.sleeper)
    for vacated in move.vacated:
        plan.release(vacated, f"{reason}, and needs these GPUs for a host of another kind.")
    if move.sleeper:
        plan.wake(move.sleeper, f"{reason}.")
        return
    room = move.room or plan.add_room(move.fit.group, move.node)
    if room.host and model.may_start:
        _free_memory(plan, room.node, model, model.process_bytes, math.inf)
    plan.start(model, move.fit, room, f"{reason}.")


def put_to_sleep(plan: Plan, replica: Replica, reason: str, waking: Replica | None = None) -> None:
    """With its weights if host memory allows, or else without, or else it stops."""
    model, node = replica.model, replica.room.node
    fits = plan.free_bytes[node] >= model.weights_bytes
    if fits or _free_memory(plan, node, model, model.weights_bytes, lasting_worth(plan, replica), waking):
        plan.sleep(replica, f"{reason}.", keep_weights=True)
    elif plan.free_bytes[node] >= 0:
        plan.sleep(replica, f"{reason}; host memory has no room for its weights.", keep_weights=False)
    else:
        plan.stop(replica, f"{reason}; host memory has no room for it to sleep.")


def _free_memory(
    plan: Plan, node: str, model: Model, size_bytes: int, most_worth: float, waking: Replica | None = None
) -> bool:
    """Drop sleepers' weights, if those worth less than `most_worth` suffice. For a start, stop some too."""
    if (short := size_bytes - plan.free_bytes[node]) <= 0:
        return True
    rooms = (room for rooms in plan.rooms.values() for room in rooms if room.node == node)
    sleepers = [each for room in rooms for each in room.replicas if each.state == "asleep"]
    sleepers = [each for each in sleepers if each is not waking and not each.model.traffic.waits]
    sleepers.sort(key=partial(_loss, plan))
    dropped = []
    for each in sleepers:
        if each.has_weights and short > 0 and (most_worth := most_worth - _loss(plan, each)) >= 0:
            dropped.append(each)
            short -= each.model.weights_bytes
    if short > 0 and most_worth < math.inf:
        return False
    reason = f"Host memory is short, and {model.name} needs it more."
    for each in dropped:
        (plan.drop_weights if each.model.unloads else plan.stop)(each, reason)
    for each in sleepers:
        if plan.free_bytes[node] < size_bytes and each.state == "asleep":
            plan.stop(each, reason)
    return True


def _loss(plan: Plan, sleeper: Replica) -> float:
    """Of taking its weights, which some engines give up only with their process."""
    return lasting_worth(plan, sleeper) * (1 if sleeper.model.unloads else _STOP_COST)
