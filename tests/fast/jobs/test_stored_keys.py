"""Keys that are made over HTTP, and which server of a store has them."""

import asyncio

import pytest
from msgspec.structs import replace

from serve_app.config.jobs import JobSettings
from serve_app.gateway.accounts import keys
from serve_app.gateway.jobs import redis_store
from serve_app.gateway.jobs.deployment import Listing, Site
from serve_app.gateway.jobs.stored import open_store
from tests.support.accounts import ENDLESS, NOON, Clock, Flaky, server
from tests.support.jobs import JobClient, eventually, job_input
from tests.support.local import until

pytestmark = pytest.mark.usefixtures("operator")


async def test_keys_outlast_an_outage_and_a_revoked_one_returns_neither_then_nor_with_a_restore(connect):
    flaky = Flaky(await connect())
    async with server(flaky) as api:
        ann, bob = await api.key("ann", tokens_per_day=1000), await api.key("bob")
        backup = await flaky.read("sim-1/keys")
        await api.http.delete("/keys/bob")
        flaky.down = True
        async with server(flaky) as restarted:
            assert [(await api.complete(key)).status_code for key in (ann, bob)] == [200, 401]
            assert [(await restarted.complete(key)).status_code for key in (ann, bob, None)] == [
                503,
                503,
                200,
            ]
            flaky.down = False
            await until(lambda: restarted.service.keys.stored.reads)
            assert [(await restarted.complete(key)).status_code for key in (ann, bob)] == [200, 401]

        version = (await flaky.read("sim-1/versions"))["keys"]
        restored = {("sim-1/keys", name): record for name, record in backup.items()}
        assert await flaky.write(keys.Guard("sim-1/versions", "keys", version, b"2 earlier"), restored)
        assert (await api.http.get("/keys/bob")).json()["status"] == "revoked"
    async with server(await connect()) as api:
        assert (await api.complete(bob)).status_code == 401
        assert ann["authorization"][7:].encode() not in b"".join((await flaky.read("sim-1/keys")).values())


async def test_a_keys_limits_role_expiry_and_changes(sqlite):
    clock, shares = Clock(), {"default": {"requests_per_minute": 50}}
    async with server(sqlite, clock, live={"shares": shares}, more_models=[{"model": "big"}]) as api:
        ann = await api.key("ann", models=["sim"], expires_at=NOON + 60)
        assert (await api.complete(ann)).headers["x-ratelimit-limit-requests"] == "50"
        assert (await api.complete(ann, model="big")).status_code == 404
        await api.complete()
        [own] = (await api.http.get("/keys", headers=ann)).json()["data"]
        assert (own["role"], own["created_by"], "secret" in own) == ("client", None, False)
        assert (
            own["spent"]["tokens_per_day"]
            == sum((await api.counts(key=ann))[1:])
            < sum((await api.counts())[1:])
        )
        for method, path, status in (
            ("GET", "/keys/boss", 404),
            ("PATCH", "/keys/ann", 403),
            ("GET", "/key-changes", 403),
            ("GET", "/v1/organization/usage.csv?start_time=0&api_key_ids=boss", 403),
        ):
            assert (await api.http.request(method, path, json={}, headers=ann)).status_code == status

        clock.now += 60
        assert "expired at 2027-01-15T12:01:00Z" in (await api.complete(ann)).text
        await api.http.patch("/keys/ann", json={"expires_at": None, "role": "operator"})
        rotated = {"authorization": (await api.http.post("/keys/ann/rotate", headers=ann)).json()["secret"]}
        assert [(await api.complete(key)).status_code for key in (ann, rotated)] == [401, 200]
        changes = (await api.http.get("/key-changes")).json()["data"]
        assert [(one["by"], one["action"]) for one in changes] == [
            ("ann", "rotate"),
            ("boss", "update"),
            ("boss", "create"),
        ]

        for body, cause in (
            ({"name": "boss"}, "FOREBAY_API_KEYS"),
            ({"name": "ann"}, "exists"),
            ({"name": "anonymous"}, "reserved"),
            ({"name": "a/b"}, "name"),
            ({"name": "b", "token_per_day": 1}, "Did you mean 'tokens_per_day'"),
            ({"name": "b", "models": ["bog"]}, "Did you mean 'big'"),
            ({"name": "b", "expires_at": 5}, "has passed"),
        ):
            assert cause in (await api.http.post("/keys", json=body)).json()["error"]


async def test_a_name_is_inherited_only_on_request_and_the_file_owns_its_names(sqlite, tmp_path):
    (path := tmp_path / "keys").write_text("operator:operator-secret\nold:old-secret")
    async with server(sqlite, live={"http": {"keys_file": str(path)}}, model=ENDLESS) as api:
        api.use("old-secret")
        await api.upload(b"{}")
        api.use("operator-secret")
        ann, bob = await api.key("ann"), await api.key("bob")
        job = await JobClient(api.service, api.http, key=bob["authorization"]).run(job_input(90_000))
        await api.http.delete("/keys/bob")

        async def cancelled():
            return (await api.stored.jobs.find(job)).status == "CANCELLED"

        await eventually(cancelled)
        path.write_text("operator:operator-secret\nann:ann-secret")
        api.service.keys._read_at = -1
        for name in ("old", "bob"):
            assert "inherit" in (await api.http.post("/keys", json={"name": name})).text
        old = await api.key("old", inherit=True)
        assert len((await api.http.get("/v1/files", headers=old)).json()["data"]) == 1
        listed = [(key["source"], key["status"]) for key in (await api.http.get("/keys")).json()["data"][:2]]
        assert listed == [("file", "active"), ("store", "shadowed")]
        assert (await api.complete(ann)).status_code == 401


async def test_with_keys_off_nobody_makes_one(sqlite, monkeypatch):
    monkeypatch.delenv("FOREBAY_API_KEYS")
    async with server(sqlite) as api:
        assert "FOREBAY_API_KEYS=operator:" in (await api.http.post("/keys", json={"name": "a"})).text
        await api.complete()
        assert (await api.usage(group_by="api_key_id"))[0]["api_key_id"] == "anonymous"


async def test_accounts_stay_with_a_port_and_apart_from_another_deployment(connect):
    async with server(await connect(), site=Site("app", "a", "host:1")) as api:
        await api.complete(ann := await api.key("ann"))
        async with server(await connect(), site=Site("app", "b", "host:2"), model={"model": "b"}) as other:
            assert ((await other.complete(ann)).status_code, await other.usage()) == (401, [])
    async with server(await connect(), site=Site("app", "c", "host:1"), model={"model": "newer"}) as api:
        await api.complete(ann)
        assert (await api.counts())[0] == 2
        # As in a second container, which may have the same address.
        async with server(await connect(), site=Site("app", "d", "host:1"), model={"model": "d"}) as other:
            assert ((await other.complete(ann)).status_code, await other.usage()) == (401, [])


async def test_a_running_deployment_keeps_its_accounts_after_the_settings_have_named_it(connect):
    async with server(await connect(), site=Site("app", "a", "host:1")) as api:
        ann = await api.key("ann")
    async with server(await connect(), site=Site("app", "b", "host:1"), jobs={"deployment": "sim-1"}) as api:
        assert (await api.complete(ann)).status_code == 200
        async with server(await connect(), site=Site("app", "c", "host:1"), model={"model": "c"}) as other:
            assert (await other.complete(ann)).status_code == 401


async def test_a_deployment_that_redis_has_just_dropped_keeps_its_accounts(redis_server, monkeypatch):
    monkeypatch.setattr(redis_store, "ATTEND_EVERY_S", 0.15)
    monkeypatch.setattr(redis_store, "BACK_WITHIN_S", 60)
    store, second = [await open_store(JobSettings(store="redis")) for _ in range(2)]
    async with server(store, site=Site("app", "a", "host:1")) as api:
        ann = await api.key("ann")
        redis_server.client.client_kill_filter(_type="pubsub")  # as a restart or a failover does
        async with server(second, site=Site("app", "b", "host:1"), model={"model": "b"}) as other:
            assert (await other.complete(ann)).status_code == 401
    await asyncio.gather(store.close(), second.close())


def test_keys_that_cannot_be_read_make_no_server_the_heir_of_another():
    own = Listing(application="app", cluster="a", address="host:1", models=frozenset(), key_names=frozenset())

    assert not own.is_twin_of(replace(own, key_names=frozenset(["boss"])))
