"""Stored work, when a running gateway's models change."""

from serve_app.config.model import ModelSettings
from serve_app.gateway.jobs.deployment import Site
from tests.support.jobs import batch_line, eventually, stored_api
from tests.support.local import until
from tests.support.stored_work import INSTANT, STEADY, Valve


async def test_a_running_batch_keeps_the_lines_of_a_removed_model_for_its_return(sqlite):
    async with stored_api(sqlite, STEADY, model=INSTANT, more_models=[{"model": "second"}]) as api:
        valve, both = Valve(api), api.service.settings.models
        batch = await api.start([batch_line(name, 1, model=name) for name in ("second", "sim")])
        await until(lambda: valve.waiting == 2)
        await api.service.set_models(both[:1])
        valve.open.set()
        await api.until(batch, lambda batch: batch["request_counts"]["completed"])
        await until(lambda: not api.stored.batches.claims.runs)
    async with stored_api(sqlite, STEADY, model=INSTANT, more_models=[{"model": "second"}]) as api:
        _, output, errors = await api.finish(batch)
    assert ([line["custom_id"] for line in output], errors) == (["sim", "second"], [])


async def test_a_server_that_is_restarted_with_its_changed_models_finds_its_files(sqlite):
    async def is_listed():
        await api.stored.files.index.deployment.name()
        return b"other" in await sqlite.deployments()

    async with stored_api(sqlite, STEADY, Site("app", "first", ":1")) as api:
        file = (await api.upload(b"1")).json()["id"]
        await api.service.set_models([ModelSettings(model="other", engine="simulated")])
        await eventually(is_listed)
        own = await api.stored.files.index.deployment.name()
    async with stored_api(sqlite, STEADY, Site("app", "second", ":1"), model={"model": "other"}) as api:
        assert await api.stored.files.index.deployment.name() == own
        assert (await api.http.get(f"/v1/files/{file}/content")).text == "1"
