"""The job API over the simulated engine, in the test's own process."""

import asyncio
import json
from contextlib import asynccontextmanager

import httpx
from fastapi import FastAPI

from serve_app.gateway.api import work
from serve_app.gateway.api.http.gate import Gate
from serve_app.gateway.api.http.records import Records
from serve_app.gateway.api.openai.batches import routes as batches
from serve_app.gateway.api.openai.files import routes as files
from serve_app.gateway.api.openai.responses import routes as responses
from serve_app.gateway.api.runpod import routes as runpod
from serve_app.gateway.api.stored import handlers
from serve_app.gateway.jobs.retention import Timing
from serve_app.gateway.jobs.stored import Stored
from tests.support.local import simulated_service

QUICK = Timing(poll_s=0.01, follow_s=0.005, write_s=0.002, write_events=1, lease_s=30)


def job_input(max_tokens=8, *, prompt="Hello", batch_size=None, **sampling):
    """A greedy job, which streams if it has a `batch_size`."""
    params = {"max_tokens": max_tokens, "temperature": 0, **sampling}
    return {"prompt": prompt, "sampling_params": params, "stream": bool(batch_size), "batch_size": batch_size}


def text_of(yields, index=0):
    return "".join(item["text"] for items in yields for item in items if item.get("index", 0) == index)


def outcome(yields):
    """Each choice's text and last usage. Where the items are cut depends on timing."""
    items = [item for items in yields for item in items]
    return {item.get("index", 0): (text_of(yields, item.get("index", 0)), item["usage"]) for item in items}


async def eventually(check, timeout_s=60):
    """Wait until `await check()` is true. The time-out only keeps a broken test from hanging."""
    async with asyncio.timeout(timeout_s):
        while not (value := await check()):
            await asyncio.sleep(0.003)
    return value


class JobClient:
    def __init__(self, service, http, endpoint="any", key=None):
        self.service, self.http, self._endpoint = service, http, endpoint
        self._headers = {"authorization": key} if key else {}

    def at(self, endpoint="any", key=None):
        return JobClient(self.service, self.http, endpoint, key)

    async def get(self, path):
        return await self.http.get(f"/v2/{self._endpoint}/{path}", headers=self._headers)

    async def post(self, path, **body):
        return await self.http.post(f"/v2/{self._endpoint}/{path}", json=body, headers=self._headers)

    async def run(self, job, **more):
        return (await self.post("run", input=job, **more)).raise_for_status().json()["id"]

    async def runsync(self, job, **more):
        return (await self.post("runsync", input=job, **more)).raise_for_status().json()

    async def until(self, job_id, status):
        async def reached():
            report = (await self.get(f"status/{job_id}")).json()
            return report.get("status") == status and report

        return await eventually(reached)

    async def take(self, job_id):
        return [chunk["output"] for chunk in (await self.get(f"stream/{job_id}")).json()["stream"]]

    def load(self):
        """The default model's queued and running generations."""
        model = self.service.backend.status().models[0]
        return model.queued, model.running


def _router(api, service, stored):
    return api.router(service, stored) if api.router.__code__.co_argcount > 1 else api.router(service)


_PATHS = {}  # of each API whose routes have been built once


@asynccontextmanager
async def gateway(apis, store, timing=QUICK, site=None, **service_options):
    """One gateway. Building routes is half of a test's time, so an API's are built at its first request."""
    async with simulated_service(**service_options) as service:
        stored, records, unbuilt = Stored(), Records(service.live, service.recorder), list(apis)
        app = FastAPI()
        app.add_middleware(Gate, service=service, records=records, error_forms={})

        async def build_routes(request):
            for api in list(unbuilt):
                if api not in _PATHS or any(path.match(request.url.path) for path in _PATHS[api]):
                    unbuilt.remove(api)
                    app.router.routes += (routes := _router(api, service, stored).routes)
                    _PATHS[api] = [route.path_regex for route in routes]

        http = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://test")
        http.event_hooks["request"].append(build_routes)
        async with stored.running(store, service, handlers(service, stored), timing, site), http:
            yield service, stored, http


@asynccontextmanager
async def job_api(*args, **options):
    async with gateway([runpod], *args, **options) as (service, _, http):
        yield JobClient(service, http)


@asynccontextmanager
async def file_api(*args, **options):
    async with gateway([files, batches], *args, **options) as parts:
        yield BatchClient(*parts)


@asynccontextmanager
async def stored_api(*args, key=None, **options):
    """Every API that stores something."""
    async with gateway([runpod, files, batches, responses, work], *args, **options) as parts:
        api = BatchClient(*parts)
        api.jobs = JobClient(api.service, api.http, "e")
        if key:
            api.use(key)
        yield api


def batch_line(custom_id, max_tokens=4, **body):
    body = {"prompt": f"Hello {custom_id}", "max_tokens": max_tokens, "temperature": 0, **body}
    return {"custom_id": custom_id, "method": "POST", "url": "/v1/completions", "body": body}


def json_lines(lines):
    return "".join(f"{json.dumps(line, ensure_ascii=False)}\n" for line in lines).encode()


class BatchClient:
    def __init__(self, service, stored, http):
        self.service, self.stored, self.http = service, stored, http

    def use(self, key):
        self.http.headers["authorization"] = f"Bearer {key}"

    async def respond(self, tokens=2, **fields):
        body = {"model": "sim", "input": "Hello", "max_output_tokens": tokens, "temperature": 0, **fields}
        return await self.http.post("/v1/responses", json=body)

    async def upload(self, content, **fields):
        return await self.http.post("/v1/files", data={"purpose": "batch", **fields}, files={"file": content})

    async def start(self, content, endpoint="/v1/completions", **fields):
        upload = await self.upload(content if isinstance(content, bytes) else json_lines(content))
        body = {"input_file_id": upload.raise_for_status().json()["id"], "endpoint": endpoint, **fields}
        return (await self.http.post("/v1/batches", json=body)).raise_for_status().json()["id"]

    async def until(self, batch_id, check):
        async def reached():
            batch = (await self.http.get(f"/v1/batches/{batch_id}")).json()
            return check(batch) and batch

        return await eventually(reached)

    async def finish(self, batch_id):
        """The batch once it has ended, and the lines of its output and error files."""
        batch = await self.until(
            batch_id, lambda b: b["status"] in ("completed", "failed", "expired", "cancelled")
        )
        return batch, await self._lines(batch["output_file_id"]), await self._lines(batch["error_file_id"])

    async def _lines(self, file_id):
        content = (await self.http.get(f"/v1/files/{file_id}/content")).content if file_id else b""
        return [json.loads(line) for line in content.splitlines()]
