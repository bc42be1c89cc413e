"""A gateway with every API that the ledger counts, called with the key of its operator, `boss`."""

from contextlib import asynccontextmanager
from dataclasses import replace

from serve_app.gateway.api import keys as key_routes
from serve_app.gateway.api import rerank, usage
from serve_app.gateway.api.anthropic import routes as messages
from serve_app.gateway.api.openai import completions, embeddings
from serve_app.gateway.api.openai.batches import routes as batches
from serve_app.gateway.api.openai.files import routes as files
from serve_app.gateway.api.openai.responses import routes as responses
from serve_app.gateway.api.runpod import routes as runpod
from serve_app.gateway.jobs.store import StoreUnavailable
from tests.support.jobs import QUICK, BatchClient, gateway

NOON = 1_800_014_400  # 2027-01-15T12:00:00Z
APIS = [key_routes, usage, completions, embeddings, rerank, messages, runpod, files, batches, responses]
ENDLESS = {"context_tokens": 100_000}
COUNTS = ("num_model_requests", "input_tokens", "output_tokens")


class Clock:
    now = NOON

    def __call__(self):
        return self.now


class Flaky:
    """A store whose tables can be down, or can lose the answer to a write that they have made."""

    def __init__(self, store):
        self._store, self._tables = store, store.tables()
        self.down, self.lost_answers = False, 0

    def __getattr__(self, name):
        return getattr(self._store, name)

    def tables(self):
        return self

    async def read(self, *arguments):
        if self.down:
            raise StoreUnavailable("It is down.")
        return await self._tables.read(*arguments)

    async def fields(self, table):
        return list(await self.read(table))

    async def write(self, *arguments):
        if self.down:
            raise StoreUnavailable("It is down.")
        written = await self._tables.write(*arguments)
        if self.lost_answers:
            self.lost_answers -= 1
            raise StoreUnavailable("The answer was lost.")
        return written


class Server(BatchClient):
    async def key(self, name, **settings):
        made = await self.http.post("/keys", json={"name": name, **settings})
        assert made.status_code == 200, made.text
        return {"authorization": f"Bearer {made.json()['secret']}"}

    async def complete(self, key=None, tokens=4, **fields):
        body = {"prompt": "Hi", "max_tokens": tokens, "ignore_eos": True, **fields}
        return await self.http.post("/v1/completions", json=body, headers=key)

    async def usage(self, path="usage", key=None, **query):
        reply = await self.http.get(
            f"/v1/organization/{path}", params={"start_time": NOON, **query}, headers=key
        )
        assert reply.status_code == 200, reply.text
        return [result for bucket in reply.json()["data"] for result in bucket["results"]]

    async def counts(self, **query):
        results = await self.usage(**query)
        return [sum(result[name] for result in results) for name in COUNTS]

    def running(self):
        return self.service.backend.status().models[0].running


@asynccontextmanager
async def server(store, clock=None, **options):
    async with gateway(APIS, store, replace(QUICK, clock=clock or Clock()), **options) as parts:
        api = Server(*parts)
        api.use("boss-secret")
        yield api
