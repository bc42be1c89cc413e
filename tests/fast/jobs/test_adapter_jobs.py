"""Stored work that names an adapter, which may be replaced or removed before the work ends."""

import pytest

from serve_app.gateway.api.openai.responses import routes as responses
from serve_app.gateway.api.runpod import routes as runpod
from tests.support.adapters import blank_adapter
from tests.support.jobs import (
    JobClient,
    batch_line,
    eventually,
    file_api,
    gateway,
    job_api,
    job_input,
    text_of,
)

MODEL = {"lora": True, "context_tokens": 100_000}


def tuned(folder, seed=0):
    return {"model": MODEL, "live": {"adapters": {"tuned": blank_adapter(folder, seed)}}}


async def test_a_job_runs_the_adapter_wherever_it_is_named_and_never_another_model(sqlite, tmp_path):
    async with job_api(sqlite, **tuned(tmp_path / "a"), more_models=[{"model": "other"}]) as api:

        async def text(endpoint, **named):
            return text_of((await api.at(endpoint).runsync(job_input() | named))["output"])

        texts = {await text("tuned"), await text("any", model="tuned"), await text("sim", model="tuned")}
        assert len(texts) == 1 and await text("sim") not in texts
        for endpoint, model, status in (
            ("tunde", None, 404),
            ("tunde", "sim", 404),
            ("sim", ["tuned"], 400),
            ("sim", "tunde", 404),
            ("other", "tuned", 400),
        ):
            assert (
                await api.at(endpoint).post("run", input=job_input() | {"model": model})
            ).status_code == status


async def test_a_batch_fails_only_the_lines_whose_adapter_is_unknown(sqlite, tmp_path):
    lines = [batch_line(name, prompt="Hi", model=name) for name in ("sim", "tuned", "tunde")]
    async with file_api(sqlite, **tuned(tmp_path / "a")) as api:
        _, done, [failed] = await api.finish(await api.start(lines))

    bodies = {line["custom_id"]: line["response"]["body"] for line in done}
    assert bodies["tuned"]["model"] == "tuned" and bodies["tuned"]["choices"] != bodies["sim"]["choices"]
    assert failed["custom_id"] == "tunde"


@pytest.mark.parametrize(
    ("change", "why"), [("none", None), ("replaced", "was replaced"), ("removed", "not served")]
)
async def test_a_job_and_a_response_resume_only_on_the_same_weights(sqlite, tmp_path, change, why):
    apis = [runpod, responses]
    async with gateway(apis, sqlite, **tuned(tmp_path / "a")) as (service, _, http):
        job_id = await JobClient(service, http, "tuned").run(job_input(90_000, batch_size=1))
        body = {"model": "tuned", "input": "Hi", "background": True, "max_output_tokens": 90_000}
        response_id = (await http.post("/v1/responses", json=body)).json()["id"]

        async def steps():
            return (await sqlite.get(job_id)).steps, (await sqlite.of("response").get(response_id)).steps

        async def both_beyond(earlier):
            return all(now > before for now, before in zip(await steps(), earlier, strict=True))

        await eventually(lambda: both_beyond((0, 5)))

    later = (
        {"model": {**MODEL, "aliases": ["*"]}} if change == "removed" else tuned(tmp_path / "a", bool(why))
    )
    stored = await steps()
    async with gateway(apis, sqlite, **later) as (service, _, http):
        if why is None:
            await eventually(lambda: both_beyond(stored))
            return

        async def failure():
            return (await http.get(f"/v1/responses/{response_id}")).json()["error"]

        job = await JobClient(service, http).until(job_id, "FAILED")
        for message in (job["error"], (await eventually(failure))["message"]):
            assert "'tuned'" in message and why in message


async def test_with_several_models_an_endpoint_may_be_any_id_but_a_mistyped_name(sqlite):
    async with job_api(sqlite, more_models=[{"model": "acme/coder"}]) as api:
        for endpoint, model, status in (
            ("x7k2m9q4", None, 200),
            ("codre", None, 404),
            ("x7k2m9q4", "c", 404),
        ):
            reply = await api.at(endpoint).post("run", input=job_input() | {"model": model})
            assert reply.status_code == status


async def test_an_alias_for_every_name_does_not_outrank_the_model_in_a_jobs_input(sqlite):
    short = {"model": "org/short", "aliases": ["brief-*"], "simulated": {"reply_tokens": 2}}
    async with job_api(sqlite, more_models=[short, {"model": "rest", "aliases": ["*"]}]) as api:

        async def text(endpoint, model=None):
            return text_of((await api.at(endpoint).runsync(job_input() | {"model": model}))["output"])

        assert await text("x7k2m9q4", "org/short") == await text("org/short") != await text("x7k2m9q4")
        assert await text("brief-1", "gpt-4o") == await text("org/short")
