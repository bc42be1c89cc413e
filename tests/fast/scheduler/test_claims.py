"""A gateway that waits at a replica gets its turn there."""

from serve_app.config.model import ModelSettings
from serve_app.core.engine import Capacity
from serve_app.engines.simulated import SimulatedEngine
from serve_app.policy.capacity import Need
from serve_app.worker.occupancy import Occupancy, Reservation


def test_requests_with_a_cached_prefix_overtake_another_gateways_claim_only_for_a_second():
    engine = SimulatedEngine(ModelSettings(model="sim", engine="simulated"))
    now_s = 0.0
    occupancy = Occupancy(engine, Capacity(64, 10**6, 100), None, lambda: now_s)
    warm, cold = Need(150, 150, 0, patience_tokens=800), Need(20, 20, 0)
    reservations = [Reservation("a", warm, lambda: None) for _ in range(3)]
    for reservation in reservations:
        assert occupancy.admits("a", warm)
        occupancy.add(reservation)
    assert not occupancy.admits("b", cold)
    assert occupancy.free_for("a").fits(warm)

    now_s = 1.0
    assert not occupancy.admits("b", cold)
    for reservation in reservations[:2]:
        assert not occupancy.free_for("a").fits(warm)
        occupancy.remove(reservation)

    assert occupancy.admits("b", cold) and occupancy.admits("a", warm)
