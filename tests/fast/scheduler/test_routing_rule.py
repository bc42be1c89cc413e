"""No request reaches a replica that the routing rule has not chosen."""

import pytest

from serve_app.policy import routing
from tests.support.fleet import Bench, make_request
from tests.support.local import until

LONG = 50_000


@pytest.fixture
def never_b(monkeypatch):
    def rule(candidates):
        return next((each for each in candidates.at_random(8) if each.id != "b"), None)

    monkeypatch.setitem(routing.RULES, "warmest", rule)


@pytest.mark.parametrize("claims", [False, True], ids=["after a report", "by a claim"])
async def test_a_waiting_request_goes_only_where_the_rule_says(never_b, claims):
    bench = await Bench(slots=1).add("a", "b")
    first, started = bench.start(make_request(max_tokens=LONG))
    await until(lambda: started)
    _, ids = bench.start(make_request(max_tokens=LONG))
    if claims:
        bench.share_fleet()
    await bench.pass_time(8)
    assert (bench.running("b"), ids) == (0, [])

    first.cancel()
    await until(lambda: ids)
    assert (bench.running("a"), bench.running("b")) == (1, 0)
