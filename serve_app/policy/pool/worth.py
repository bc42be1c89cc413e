"""What a worker is worth to its model, in requests a second, and for how long its GPU is its own."""

import math

from serve_app.policy.pool import Model
from serve_app.policy.pool.plan import ACTIVE, Plan, Replica, Room

PATIENCE_S = 60.0  # a model whose work has not moved for this long takes a GPU, whatever that costs
SIGNAL_S = 0.5  # what a first token takes beyond the swap
MARGIN = 2.0  # how much more a worker must be worth than those that it displaces, or they would swap back
LEAST_TURN_S = 1.0  # a worker that has just woken gets this long to take its queue
TURN_SWAPS = 4  # a whole turn is this many times what it takes to sleep, wake and resume
FREE_PAUSES = 3  # how many turns may be cut short to meet others' targets, before they are made up for
_PREFILL_TOKENS_PER_S = 20_000  # a migration computes its prompt again
_MOST_DOUBLINGS = 6
_TAKEN = 0.25  # the chance that a GPU is taken when it is next needed
_STILL_TAKEN = 0.8  # that chance, for one that is taken now
_HELD_S = 15.0  # for how long a request keeps other models from a GPU


def marginal_rate(model: Model, nth: int, now_s: float) -> float:
    """The requests that would be late without the model's `nth` awake replica."""
    rate, demand = model.traffic.rate(now_s), model.traffic.demand
    if nth <= 1:
        return rate
    fill = min((demand.queued + demand.running) / (model.slots * (nth - 1)), 1)
    return max(rate, demand.queued / PATIENCE_S) / nth * fill**4


def worth(plan: Plan, replica: Replica) -> float:
    """The requests that depend on it for the next moments. Its model's other workers lessen that."""
    if replica.worth is None:
        awake, stranded = 0, 1.0
        for each in plan.replicas[replica.model.name]:
            if each is not replica:
                awake += each.state in ACTIVE
                if each.has_weights:
                    stranded *= _TAKEN if each.room.free >= each.growth else _STILL_TAKEN
        if replica.state in ACTIVE:
            replica.worth = marginal_rate(replica.model, awake + 1, plan.now_s) * math.sqrt(stranded)
        else:
            replica.worth = replica.model.traffic.rate(plan.now_s) * stranded * _TAKEN**awake
    return replica.worth


def lasting_worth(plan: Plan, sleeper: Replica) -> float:
    """The same over the next hour, to choose whose weights or process go when memory is short."""
    siblings = plan.replicas[sleeper.model.name]
    others = [each for each in siblings if each is not sleeper and each.state != "stopping"]
    rate = sleeper.model.traffic.usual_rate(plan.now_s)
    if not others:
        return 2 * rate  # the next request would wait for a start, and so would the neighbours'
    is_slow = sleeper.state == "asleep" and not sleeper.has_weights
    return rate * _TAKEN ** (sum(each.has_weights or each.state in ACTIVE for each in others) + 2 * is_slow)


def taken_share(plan: Plan, room: Room, model: Model) -> float:
    """How often a request for the model would find the room in another's use."""
    rate = sum(
        each.pinned + each.model.traffic.usual_rate(plan.now_s) / len(plan.replicas[each.model.name])
        for each in room.replicas
        if each.model is not model
    )
    return 1 - math.exp(-_HELD_S * rate)


def has_turn(replica: Replica, now_s: float, *, stops: bool = False, urgent: bool = False) -> bool:
    """Whether nobody may take its GPU yet. These turns are what keeps the pool from thrashing.

    `urgent` is for a request that can still be in time.
    """
    if not replica.is_busy:
        return replica.state not in ("awake", "asleep")
    model, awake_s = replica.model, now_s - replica.worker.since_s
    demand = model.traffic.demand
    kv_tokens = demand.kv_tokens * replica.worker.running / max(demand.queued + demand.running, 1)
    prefill_s = min(kv_tokens / _PREFILL_TOKENS_PER_S, model.start_s)
    if demand.cut_short:  # that guess may be too low, and a prompt longer than a turn would never end
        prefill_s = max(prefill_s, LEAST_TURN_S) * 2 ** min(demand.cut_short, _MOST_DOUBLINGS)
    if stops:  # the replies of an outdated worker may have no other to migrate to
        return replica.outdated or awake_s < max(model.start_s, TURN_SWAPS * max(prefill_s, LEAST_TURN_S))
    turn_s = TURN_SWAPS * max(model.sleep_s + model.wake_s + prefill_s, LEAST_TURN_S)
    if awake_s >= turn_s:
        return False
    if not urgent or awake_s < LEAST_TURN_S + prefill_s:
        return True
    return model.traffic.interruptions(now_s, turn_s) > FREE_PAUSES
