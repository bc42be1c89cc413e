"""What an owner still has after a server has come back with other settings."""

from serve_app.gateway.jobs.deployment import Site
from tests.support.jobs import batch_line, stored_api
from tests.support.stored_work import INSTANT, STEADY, Valve, endings, one_of_each


def server(store, cluster, address=":1", *, model="sim", name=None, aliases=(), **options):
    model = {"model": model, "name": name or model, "aliases": list(aliases), **INSTANT}
    return stored_api(store, STEADY, Site("app", cluster, address), model=model, **options)


async def listed(api, kind):
    return [item["id"] for item in (await api.http.get(f"/v1/{kind}")).json()["data"]]


async def test_a_server_with_another_model_hands_out_what_has_finished(connect, request):
    async with server(await connect(), "first", "127.0.0.1:1") as api:
        response = (await api.respond()).json()["id"]
        batch, output, _ = await api.finish(await api.start([batch_line("a", 1)]))
        Valve(api)
        waiting = await api.start([batch_line("b", 1)])
        files = await listed(api, "files")
    async with server(await connect(), "second", "0.0.0.0:1", model="other") as api:
        assert (await api.respond(model="other", previous_response_id=response)).is_success
        assert (await api.finish(batch["id"]))[:2] == (batch, output)
        if "sqlite" in request.node.name:
            assert (await listed(api, "files"), await listed(api, "batches")) == (files, [batch["id"]])
        refusal = await api.http.get(f"/v1/batches/{waiting}")
        assert (refusal.status_code, "'sim-1'" in refusal.text) == (404, True)

        again = {"input_file_id": batch["input_file_id"], "endpoint": "/v1/completions"}
        ended, _, _ = await api.finish((await api.http.post("/v1/batches", json=again)).json()["id"])
        assert (ended["status"], ended["model"]) == ("completed", "other")


async def test_a_server_whose_port_another_model_has_taken_keeps_its_files(sqlite):
    async with server(sqlite, "first") as api:
        file = (await api.upload(b"1")).json()["id"]
    async with server(sqlite, "second", model="other") as other, server(sqlite, "third", ":2") as api:
        assert (await listed(api, "files"), await listed(other, "files")) == ([file], [])
        assert (await other.http.get(f"/v1/files/{file}")).status_code == 404


async def test_a_second_server_of_the_model_takes_nothing_away_by_starting_first(sqlite):
    async with server(sqlite, "first") as api:
        file = (await api.upload(b"1")).json()["id"]
    async with server(sqlite, "second", ":2"), server(sqlite, "third") as api:
        assert (await api.http.get(f"/v1/files/{file}/content")).text == "1"


async def test_a_server_that_gains_a_neighbours_model_does_not_take_its_place(sqlite):
    both = {"more_models": [{"model": "added"}]}
    async with server(sqlite, "first") as api:
        file = (await api.upload(b"1")).json()["id"]
        async with server(sqlite, "second", ":2", **both) as neighbour:
            await neighbour.upload(b"2")
    async with server(sqlite, "third", **both) as api:
        assert await listed(api, "files") == [file]


async def test_another_key_or_a_deployment_with_a_name_of_its_own_reads_nothing(sqlite, monkeypatch):
    async with server(sqlite, "first") as api:
        path = f"/v1/files/{(await api.upload(b'1')).json()['id']}"
    async with server(sqlite, "second", jobs={"deployment": "apart"}) as api:
        assert ((await api.http.get(path)).status_code, await listed(api, "files")) == (404, [])
    monkeypatch.setenv("FOREBAY_API_KEYS", "bob:b-secret")
    async with server(sqlite, "third", model="other", key="b-secret") as api:
        assert ((await api.http.get(path)).status_code, await listed(api, "files")) == (404, [])


async def test_a_renamed_model_that_keeps_its_old_name_as_an_alias_finishes_its_work(sqlite):
    async with server(sqlite, "first") as api:
        Valve(api)
        ids = await one_of_each(api)
    async with server(sqlite, "second", name="renamed", aliases=["sim"]) as api:
        assert (await api.http.get(f"/v1/batches/{ids[2]}")).is_success
        assert await endings(api, *ids) == ["completed", "incomplete", "completed"]


async def test_work_from_before_keys_were_on_waits_for_a_key_named_anonymous(sqlite, monkeypatch):
    async with server(sqlite, "first") as api:
        Valve(api)
        ids = await one_of_each(api)
    monkeypatch.setenv("FOREBAY_API_KEYS", "alice:a-secret")
    async with server(sqlite, "second", key="a-secret") as api:
        await endings(api, *await one_of_each(api))
    monkeypatch.setenv("FOREBAY_API_KEYS", "anonymous:a-secret")
    async with server(sqlite, "third", key="a-secret") as api:
        assert await endings(api, *ids) == ["completed", "incomplete", "completed"]


async def test_a_server_on_another_port_with_other_customers_cancels_nothing(store, monkeypatch):
    monkeypatch.setenv("FOREBAY_API_KEYS", "operator:o-secret,alice:a-secret")
    async with server(store, "first", key="a-secret") as api:
        Valve(api)
        ids = await one_of_each(api)
    with monkeypatch.context() as other:
        other.setenv("FOREBAY_API_KEYS", "operator:o-secret,bob:b-secret")
        async with server(store, "second", ":2", key="b-secret") as api:
            await endings(api, *await one_of_each(api))
    async with server(store, "third", key="a-secret") as api:
        assert await endings(api, *ids) == ["completed", "incomplete", "completed"]
