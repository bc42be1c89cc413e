from serve_app.core.fleet_events import MAX_EVENTS, EventLog, FleetEvent
from tests.support.local import simulated_service


def logged(*events):
    log = EventLog()
    for event in events:
        log.add(FleetEvent(**{"time": 0, "model": "sim", "replica": "a", "message": "It died.", **event}))
    return [(each.kind, each.replica, each.requests) for each in log.events.values()]


def test_what_several_gateways_saw_is_one_event():
    assert logged(
        {"kind": "replica_lost"},
        {"kind": "requests_migrated", "requests": 3},
        {"kind": "replica_lost", "message": "It froze."},
        {"kind": "requests_migrated", "requests": 4},
        {"kind": "replica_lost", "replica": "b"},
    ) == [("replica_lost", "a", 0), ("requests_migrated", "a", 7), ("replica_lost", "b", 0)]


def test_a_start_that_keeps_failing_is_listed_once_a_minute():
    tries = [{"kind": "start_failed", "replica": str(time_s), "time": time_s} for time_s in range(0, 100, 10)]
    assert [replica for _, replica, _ in logged(*tries)] == ["0", "70"]


def test_only_the_latest_are_kept():
    events = logged(*({"kind": "replica_lost", "replica": str(number)} for number in range(500)))
    assert (len(events), events[-1][1]) == (MAX_EVENTS, "499")


async def test_two_servers_in_one_process_each_have_their_own_events():
    async with simulated_service() as one, simulated_service() as other:
        one.backend.reject_settings("It is wrong.")
        kinds = [[event.kind for event in each.backend.status().events] for each in (other, one)]

    assert kinds == [[], ["settings_rejected"]]
