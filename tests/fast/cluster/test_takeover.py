import asyncio

import pytest

from serve_app.cluster import takeover
from serve_app.cluster.takeover import Takeover, read_sizes
from serve_app.config.live import LiveSettings
from serve_app.core.status import ModelStatus, ReplicaStatus, Status
from tests.support.api import open_api

OPERATOR, CLIENT = "0123456789abcdef-operator", "0123456789abcdef-client"
LOOK_S = 0.005  # the tests count time in these
HOLD = 10


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(takeover, "LOOK_EVERY_S", LOOK_S)
    monkeypatch.setattr(takeover, "HOLD_S", HOLD * LOOK_S)


class Upgrade:
    """An old cluster and a new one, whose sizes the test sets."""

    def __init__(self, old, timeout=1000):
        self.old, self.new = old, 1
        self.live = LiveSettings(scaling={"chat": {"min_replicas": 1, "max_replicas": 6}})
        self.takeover = Takeover(self.live, {"chat"}, lambda live: setattr(self, "live", live))
        self.waiting = asyncio.create_task(self.takeover.catch_up(self.read, self.status, timeout * LOOK_S))

    async def read(self):
        return dict(self.old)

    def status(self):
        states = ["running"] * self.new + ["starting"]
        replicas = [ReplicaStatus(id=str(number), state=state) for number, state in enumerate(states)]
        return Status(
            models=[ModelStatus(name="chat", engine="simulated", task="generate", replicas=replicas)]
        )

    async def after(self, looks=2):
        """The new cluster's floor, and whether it would take the traffic."""
        await asyncio.sleep(looks * LOOK_S)
        return self.live.scaling_of("chat").min_replicas, self.waiting.done()


async def test_traffic_waits_for_the_old_size_which_is_kept_until_a_while_after_it_has_moved():
    upgrade = Upgrade({"chat": 4})
    assert await upgrade.after(10) == (4, False)

    upgrade.new = 4
    assert await upgrade.after() == (4, True)

    following = asyncio.create_task(upgrade.takeover.follow(upgrade.read))
    assert await upgrade.after(2 * HOLD) == (4, True)
    upgrade.old = {}
    assert await upgrade.after(HOLD - 1) == (4, True)
    await following
    assert await upgrade.after() == (1, True)


async def test_the_new_config_bounds_the_size_and_a_removed_model_is_not_awaited():
    upgrade = Upgrade({"chat": 9, "removed": 2})
    upgrade.new = 6

    assert await upgrade.after() == (6, True)
    assert list(upgrade.live.scaling) == ["chat"]

    upgrade.takeover.configure(LiveSettings(scaling={"chat": {"max_replicas": 3}}))
    assert await upgrade.after() == (3, True)


async def test_an_old_cluster_that_grows_is_followed_and_not_chased():
    upgrade = Upgrade({"chat": 2})
    await upgrade.after()
    upgrade.old, upgrade.new = {"chat": 5}, 1
    assert await upgrade.after() == (5, False)

    upgrade.new = 2
    assert await upgrade.after() == (5, True)


async def test_with_no_old_cluster_left_the_new_one_serves_at_once():
    upgrade = Upgrade({"chat": 4})
    await upgrade.after()
    upgrade.old = {}

    assert await upgrade.after() == (1, True)


async def test_short_of_gpus_it_takes_the_traffic_once_no_replica_has_come_for_the_time_limit(caplog):
    upgrade = Upgrade({"chat": 4}, timeout=12)
    await upgrade.after(10)
    upgrade.new = 2

    assert await upgrade.after(10) == (4, False)
    assert await upgrade.after(6) == (4, True)
    assert "2 of the old cluster's 4" in caplog.text


@pytest.mark.parametrize(
    ("keys", "own_nodes", "sizes"),
    [
        (f"customer:{CLIENT},operator:{OPERATOR}", {"new"}, {"sim": 2}),
        (f"only:{OPERATOR}", {"new"}, {"sim": 2}),
        ("", {"new"}, {"sim": 2}),
        (f"operator:{OPERATOR}", {"local"}, {}),
        (f"customer:{CLIENT},other:{OPERATOR}", {"new"}, {}),
    ],
)
async def test_another_clusters_size_is_read_with_an_operators_key(
    monkeypatch, caplog, keys, own_nodes, sizes
):
    monkeypatch.setenv("FOREBAY_API_KEYS", keys)
    async with open_api(live={"scaling": {"sim": {"min_replicas": 2}}}, sockets=True) as api:
        assert await read_sizes(str(api.base_url), LiveSettings(), lambda: own_nodes) == sizes

    assert ("refuses" in caplog.text) == ("other" in keys)
    assert OPERATOR not in caplog.text


async def test_an_address_that_no_longer_answers_has_no_size():
    async with open_api(sockets=True) as api:
        url = str(api.base_url)

    assert await read_sizes(url, LiveSettings(), set) == {}
