"""Files and batches as OpenAI's SDK calls them, and what an upload may be."""

import json
import random
from dataclasses import replace

import httpx
import openai
import pytest

from serve_app.gateway.api.app import create_app
from serve_app.gateway.api.stored import open_stored
from tests.support.jobs import QUICK, batch_line, eventually, file_api, json_lines
from tests.support.local import serve_http, simulated_service

GREEDY = {"model": "sim", "temperature": 0}
BODIES = {
    "/v1/chat/completions": {**GREEDY, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3},
    "/v1/completions": {**GREEDY, "prompt": "Hi", "max_tokens": 3, "n": 2},
    "/v1/embeddings": {"model": "vectors", "input": ["a", "b"]},
    "/v1/responses": {**GREEDY, "input": "Hi", "max_output_tokens": 3, "store": False},
}


def lasting(value):
    """A reply without its ids and times."""
    if isinstance(value, dict):
        return {
            k: lasting(v)
            for k, v in value.items()
            if k not in ("id", "created", "cached_tokens") and not k.endswith("_at")
        }
    return [lasting(item) for item in value] if isinstance(value, list) else value


async def test_the_sdk_runs_a_batch_on_each_endpoint_and_gets_the_routes_own_replies(tmp_path):
    more_models, jobs = [{"model": "vectors", "task": "embed"}], {"path": str(tmp_path / "jobs.db")}
    async with (
        simulated_service(more_models=more_models, jobs=jobs) as service,
        open_stored(service, QUICK) as stored,
        serve_http(create_app(service, stored)) as url,
        httpx.AsyncClient(base_url=url, verify=False) as http,
    ):
        sdk, made = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none", http_client=http), []

        async def completed():
            return (batch := await sdk.batches.retrieve(made[-1])).status == "completed" and batch

        for endpoint, body in BODIES.items():
            content = json_lines([{"custom_id": "a", "method": "POST", "url": endpoint, "body": body}])
            file = await sdk.files.create(
                file=("é 1.jsonl", content),
                purpose="batch",
                expires_after={"anchor": "created_at", "seconds": 3600},
            )
            batch = await sdk.batches.create(
                input_file_id=file.id, endpoint=endpoint, completion_window="24h", metadata={"a": "b"}
            )
            made.append(batch.id)
            batch = openai.types.Batch.model_validate((await eventually(completed)).to_dict())
            result = json.loads((await sdk.files.content(batch.output_file_id)).text)

            assert lasting(result["response"]["body"]) == lasting(
                (await http.post(endpoint, json=body)).json()
            )
            assert (batch.model, batch.metadata) == (body["model"], {"a": "b"})
            assert batch.usage.total_tokens == result["response"]["body"]["usage"]["total_tokens"]
            assert (file.filename, file.bytes) == ("é 1.jsonl", len(content))
            assert file.expires_at - file.created_at in range(3600, 3660)

        assert [batch.id async for batch in sdk.batches.list(limit=3)] == made[::-1]
        assert (await sdk.batches.cancel(made[0])).status == "completed"
        deleted = [await sdk.files.delete(file.id) async for file in sdk.files.list(purpose="batch", limit=1)]
        assert len(deleted) == 4
        assert [file.purpose async for file in sdk.files.list(order="asc")] == ["batch_output"] * 4


async def test_a_file_comes_back_byte_for_byte_from_another_gateway_until_it_expires(connect):
    now, content = 1000.0, random.Random(1).randbytes(1_200_000)
    timing = replace(QUICK, clock=lambda: now)
    async with file_api(await connect(), timing) as one, file_api(await connect(), timing) as two:
        path = f"/v1/files/{(await one.upload(content)).json()['id']}"

        assert (await two.http.get(f"{path}/content")).content == content
        now += 30 * 24 * 3600
        assert (await two.http.get(path)).status_code == 404

        async def emptied():
            return not await one.stored.files.store.usage()

        await eventually(emptied)


async def test_another_key_finds_no_file_and_no_batch(store, monkeypatch):
    monkeypatch.setenv("FOREBAY_API_KEYS", "alice:a-secret,bob:b-secret")
    async with file_api(store) as api:
        api.http.headers["authorization"] = "Bearer a-secret"
        batch, _, _ = await api.finish(await api.start([batch_line("a", 1)]))
        files = [f"/v1/files/{batch[name]}" for name in ("input_file_id", "output_file_id")]
        api.http.headers["authorization"] = "Bearer b-secret"
        body = {"input_file_id": batch["input_file_id"], "endpoint": "/v1/completions"}
        replies = [
            *[await api.http.get(path + end) for path in files for end in ("", "/content")],
            *[await api.http.delete(path) for path in files],
            await api.http.get(f"/v1/batches/{batch['id']}"),
            await api.http.post(f"/v1/batches/{batch['id']}/cancel"),
            await api.http.post("/v1/batches", json=body),
        ]

        assert {reply.status_code for reply in replies} == {404}
        assert [(await api.http.get(path)).json()["data"] for path in ("/v1/files", "/v1/batches")] == [
            [],
            [],
        ]
        api.http.headers["authorization"] = "Bearer a-secret"
        assert len((await api.http.get("/v1/files")).json()["data"]) == 2


async def test_a_refused_upload_names_its_cause_and_leaves_nothing(sqlite):
    part = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'

    async def endless():
        yield part
        while True:
            yield bytes(100_000)

    async with file_api(sqlite, jobs={"file_bytes": 600_000, "files_bytes": 550_000}) as api:

        async def raw(content):
            headers = {"content-type": "multipart/form-data; boundary=b"}
            return await api.http.post("/v1/files", content=content, headers=headers)

        refusals = [
            (413, "jobs.file_bytes", await api.upload(bytes(700_000))),
            (413, "jobs.file_bytes", await raw(endless())),
            (413, "beside its file", await api.upload(b"a", note="a" * 20_000)),
            (429, "jobs.files_bytes", await api.upload(bytes(590_000))),
            (400, "'purpose'", await api.upload(bytes(300_000), purpose="fine-tune")),
            (400, "jobs.file_ttl_s", await api.upload(b"a", **{"expires_after[seconds]": 10**9})),
            (400, "closing boundary", await raw(part + bytes(300_000))),
            (400, "malformed", await raw(b"--b\r\nno header\r\n\r\n")),
            (400, "two files", await raw(part + b"\r\n" + part + b"\r\n--b--")),
            (400, "no file", await api.http.post("/v1/files", files={"purpose": (None, "batch")})),
            (400, "not a form", await api.http.post("/v1/files", json={})),
        ]

        for status, cause, reply in refusals:
            assert (reply.status_code, cause in reply.json()["error"]["message"]) == (status, True), (
                reply.text
            )
        assert await api.stored.files.store.usage() == {}


@pytest.mark.parametrize("setting", ["files_per_key", "unfinished_batches"])
async def test_a_key_has_a_bounded_number_of_files_and_batches(sqlite, setting):
    async with file_api(sqlite, model={"context_tokens": 100_000}, jobs={setting: 1}) as api:
        await api.start([batch_line("a", 90_000)])

        with pytest.raises(httpx.HTTPStatusError) as refusal:
            await api.start([batch_line("a")])
        assert f"jobs.{setting}" in refusal.value.response.text
        assert ("x-should-retry" in refusal.value.response.headers) == (setting == "files_per_key")
