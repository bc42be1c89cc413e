"""Rearranges the pool for the requests to come: frees idle GPUs, spreads sleepers, gathers pinned workers."""

import math

from serve_app.policy.pool import Fit, Model
from serve_app.policy.pool.moves import SHORTLIST, Moves
from serve_app.policy.pool.plan import Plan, Replica, Room
from serve_app.policy.pool.swaps import make, put_to_sleep
from serve_app.policy.pool.worth import MARGIN, SIGNAL_S, lasting_worth, taken_share, worth

_CLASHES = 0.01  # the chance of a request during a sleep, above which no swap should have to begin with one
_WAKE_COST = 0.2  # in late requests, of one that waits for a wake but is in time
_PAYBACK_S = 7200.0  # a further sleeper must make up for its start within this long
_STARTING_SHARE = 1 / 16  # of the hosts, beyond which no further sleeper is started
_LEAST_REQUESTS_PER_S = 0.002  # below this, a model's rate is chance


def free_ahead(plan: Plan, room: Room, idle: Replica) -> None:
    """Put an idle worker to sleep now, so that the next model there only has to wake."""
    model, now_s = idle.model, plan.now_s
    beside = [
        each
        for each in room.replicas
        if each.has_weights
        and room.free < each.growth <= room.free + idle.share
        and _spare_s(each.model) >= 0
        and not plan.active(each.model)
    ]
    usual = sum(each.model.traffic.usual_rate(now_s) for each in beside)
    is_lively = usual * model.sleep_s > _CLASHES
    if not (helped := [each for each in beside if is_lively or _spare_s(each.model) < model.sleep_s]):
        return
    theirs, own = sum(worth(plan, each) for each in helped), worth(plan, idle)
    # Its own next request is late if it comes early in the sleep, or if a wake takes too long.
    late = 1.0 if _spare_s(model) < 0 else min((model.sleep_s - _spare_s(model)) * (own + theirs), 1)
    # A further replica that slept for less would be woken again at once.
    if theirs > own * (max(late, _WAKE_COST) if plan.active(model) == 1 else 1):
        likeliest = max(helped, key=lambda each: worth(plan, each)).model.name
        put_to_sleep(plan, idle, f"It is idle, and {likeliest} wakes sooner on a free GPU")


def spread(plan: Plan, moves: Moves, hindered: list[Model]) -> None:
    """A sleeper is tied to its GPU. So the model that most often finds that taken starts on a quiet one."""
    lates = [(_late_rate(plan, model), model) for model in hindered[:SHORTLIST]]
    late, model = max(lates, key=lambda each: each[0])
    replicas, fit = plan.replicas[model.name], model.fits[0]
    rooms = plan.rooms[fit.group]
    if late * _PAYBACK_S < 1:
        return
    if sum(each.state == "starting" for room in rooms for each in room.replicas) > _STARTING_SHARE * len(
        rooms
    ):
        return
    own = {each.room for each in replicas}
    others = [room for room in rooms if room.host and not room.leaving and room not in own]
    taken = {room: taken_share(plan, room, model) for room in others}
    for room in sorted(others, key=taken.__getitem__)[:SHORTLIST]:
        if (move := moves.take(room, model, fit)) and not (move.blocked or move.interrupts):
            evicted = sum(lasting_worth(plan, each) for each in move.stopped)
            if (late * (1 - taken[room]) - MARGIN * evicted) * _PAYBACK_S > move.loss + 1:
                make(
                    plan, move, model, f"{model.name} often finds its GPU taken, so it starts on another too"
                )
                return


def gather(plan: Plan, moves: Moves, blocked: Model) -> None:
    """Small pinned workers on every GPU would keep a large model out for ever, so move them together."""
    rooms = [room for room in plan.rooms[blocked.fits[0].group] if room.host and not room.leaving]
    rooms.sort(key=lambda room: sum(each.share for each in room.replicas if each.pinned))
    for replica in rooms[0].replicas if rooms else ():
        model, fit = replica.model, Fit(rooms[0].group, replica.worker.share, replica.worker.residue)
        if replica.pinned and model.may_start and plan.active(model) == model.min_replicas:
            own = {each.room for each in plan.replicas[model.name]}
            for room in reversed(rooms):
                if room not in own and (move := moves.take(room, model, fit)) and not move.blocked:
                    make(plan, move, model, f"{model.name} moves, to leave a whole GPU for {blocked.name}")
                    return


def _late_rate(plan: Plan, model: Model) -> float:
    """The requests a second that find all of its places taken. None count where it should not start now."""
    replicas, rate = plan.replicas[model.name], model.traffic.usual_rate(plan.now_s)
    is_changing = any(each.outdated or each.state == "starting" for each in replicas)
    if is_changing or rate < _LEAST_REQUESTS_PER_S or not model.may_start:
        return 0.0
    quick = (each for each in replicas if each.state != "asleep" or each.has_weights)
    return rate * math.prod(taken_share(plan, each.room, model) for each in quick)


def _spare_s(model: Model) -> float:
    """What its target leaves beside a wake."""
    return model.first_token_s - SIGNAL_S - model.wake_s
