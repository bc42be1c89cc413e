"""Records a store that an earlier release wrote, as it is when that release is killed at work.

Unpack the release with `git archive COMMIT`, and run `PYTHONPATH=. python THIS_FILE COMMIT` in its folder.
Never record one anew: users have such stores.
"""

import asyncio
import json
import os
import sqlite3
import sys
import tempfile
from contextlib import aclosing, closing
from dataclasses import replace
from pathlib import Path

from serve_app.config.jobs import JobSettings
from serve_app.gateway.jobs.stored import open_store
from tests.support import jobs
from tests.support.redis_server import RedisServer

TIMING = replace(jobs.QUICK, clock=lambda: 1000.0)
MODEL = {"slots": 64, "context_tokens": 4096, "simulated": {"step_ms": 5}}


class Scene:
    def __init__(self, service, http):
        self.http, self.ids, self.replies = http, {}, {}
        http.headers["authorization"] = "Bearer a-secret"
        generate, run = (getattr(service.backend, name, None) for name in ("generate", "run"))

        async def stalling(request):
            """A request for 12 tokens stops after five, and one for 13 never starts."""
            left = {12: 5, 13: 0}.get(request.max_tokens, 99)
            async with aclosing(generate(request)) as events:
                async for event in events:
                    if left <= 0:
                        await asyncio.Event().wait()
                    left -= len(event.token_ids)
                    yield event

        async def stalling_run(request, ticket, take):
            """The same, for the releases after decea44."""
            left = {12: 5, 13: 0}.get(request.max_tokens, 99)

            def counted(event):
                nonlocal left
                left -= len(event.token_ids)
                return take(event) or left <= 0

            if left:
                await run(request, ticket, counted)
            if left <= 0:
                await asyncio.Event().wait()

        service.backend.generate, service.backend.run = stalling, stalling_run

    async def post(self, name, path, **request):
        reply = await self.http.post(path, **request)
        assert reply.is_success, reply.text
        self.ids[name] = reply.json()["id"]
        return self.ids[name]

    async def note(self, *paths):
        for path in paths:
            self.replies[path] = (await self.http.get(path)).raise_for_status().text

    async def until(self, path, check):
        async def reached():
            return check(reply := (await self.http.get(path)).json()) and reply

        return await jobs.eventually(reached)

    async def job(self, name, status, job_input, **policy):
        job_id = await self.post(name, "/v2/e/run", json={"input": job_input, "policy": policy})
        await self.until(f"/v2/e/status/{job_id}", lambda job: job["status"] == status)
        return job_id

    async def play_jobs(self):
        ended = [
            await self.job("completed job", "COMPLETED", jobs.job_input(4, batch_size=2)),
            await self.job("failed job", "FAILED", {}),
            await self.job("late job", "TIMED_OUT", jobs.job_input(12), executionTimeout=20),
            await self.job("cancelled job", "IN_QUEUE", jobs.job_input(13)),
        ]
        await self.http.post(f"/v2/e/cancel/{ended[3]}")
        await self.http.post(f"/v2/e/retry/{ended[1]}")
        await self.until(f"/v2/e/status/{ended[1]}", lambda job: job["status"] == "FAILED")
        await self.note(*(f"/v2/e/status/{job_id}" for job_id in ended))
        await self.job("queued job", "IN_QUEUE", jobs.job_input(13))
        cut = await self.job("cut job", "IN_PROGRESS", jobs.job_input(12, batch_size=2))
        await self.until(f"/v2/e/stream/{cut}", lambda reply: reply["stream"])

    async def response(self, name, tokens, **more):
        body = {"model": "sim", "input": "Hello", "max_output_tokens": tokens, "temperature": 0, **more}
        return f"/v1/responses/{await self.post(name, '/v1/responses', json=body)}"

    async def play_responses(self):
        note = "n" * (600 if sys.argv[1] == "decea44" else 512)  # later releases have a bound
        plain = await self.response("plain response", 4, metadata={"note": note})
        done = await self.response("background response", 4, background=True)
        await self.until(done, lambda response: response["status"] == "incomplete")
        cancelled = await self.response("cancelled response", 13, background=True)
        await self.http.post(f"{cancelled}/cancel")
        await self.note(plain, f"{plain}/input_items", done, f"{done}?stream=true", cancelled)
        await self.response("queued response", 13, background=True, metadata={"note": note})
        await self.response("cut response", 12, background=True)

    async def batch(self, name, content, check):
        file_id = await self.post(
            f"{name} input", "/v1/files", data={"purpose": "batch"}, files={"file": content}
        )
        body = {"input_file_id": file_id, "endpoint": "/v1/completions", "metadata": {"name": name}}
        path = f"/v1/batches/{await self.post(name, '/v1/batches', json=body)}"
        await self.until(path, check)
        return path

    async def play_batches(self):
        good, bad, slow = jobs.batch_line("a"), jobs.batch_line("b", stream=True), jobs.batch_line("c", 13)
        mixed, halting = jobs.json_lines([good, bad]), jobs.json_lines([good, slow])
        ended = [
            await self.batch("completed batch", mixed, lambda b: b["status"] == "completed"),
            await self.batch("failed batch", b"[]", lambda b: b["status"] == "failed"),
            await self.batch("cancelled batch", halting, lambda b: b["request_counts"]["completed"]),
        ]
        await self.http.post(f"{ended[2]}/cancel")
        await self.until(ended[2], lambda b: b["status"] == "cancelled")
        await self.batch("cut batch", halting, lambda b: b["request_counts"]["completed"])
        await self.http.delete(f"/v1/files/{self.ids['cut batch input']}")
        await self.batch("fresh batch", jobs.json_lines([slow]), lambda b: b["status"] == "in_progress")
        files = (await self.http.get("/v1/files")).json()["data"]
        await self.note(*ended, "/v1/files", *(f"/v1/files/{file['id']}/content" for file in files))


def sqlite_script(path):
    with closing(sqlite3.connect(path)) as db:
        pragmas = ("application_id", "user_version", "journal_mode")
        lines = [f"PRAGMA {name} = {db.execute(f'PRAGMA {name}').fetchone()[0]};" for name in pragmas]
        return lines + [line for line in db.iterdump() if not line.startswith('INSERT INTO "leases"')]


def redis_commands(client):
    for key in sorted(key for key in client.scan_iter() if b":lease:" not in key):
        match client.type(key):
            case b"string":
                command = [b"SET", key, client.get(key)]
            case b"list":
                command = [b"RPUSH", key, *client.lrange(key, 0, -1)]
            case b"hash":
                command = [b"HSET", key, *(part for pair in client.hgetall(key).items() for part in pair)]
            case _:
                pairs = client.zrange(key, 0, -1, withscores=True, score_cast_func=bytes)
                command = [b"ZADD", key, *(part for pair in pairs for part in reversed(pair))]
        yield [part.decode() for part in command]


async def record(commit, kind, folder, redis):
    store = await open_store(JobSettings(store=kind, path=f"{folder}/jobs.db"))
    if commit == "632c75e":  # it had only jobs
        gateway = jobs.job_api(store, TIMING, model=MODEL)
    else:
        from serve_app.gateway.api.openai.responses import routes as responses

        gateway = jobs.gateway([jobs.runpod, jobs.files, jobs.batches, responses], store, TIMING, model=MODEL)
    async with gateway as parts:
        scene = Scene(parts.service, parts.http) if commit == "632c75e" else Scene(parts[0], parts[2])
        await scene.play_jobs()
        if commit != "632c75e":
            await scene.play_responses()
            await scene.play_batches()
        await asyncio.sleep(1)
        dump = sqlite_script(f"{folder}/jobs.db") if kind == "sqlite" else list(redis_commands(redis.client))
    await store.close()
    recorded = {"ids": scene.ids, "replies": scene.replies}
    lines = map(json.dumps, [recorded, *dump])
    Path(__file__).with_name(f"{commit}.{kind}.jsonl").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, RedisServer(Path(folder)) as server:
        os.environ.update(FOREBAY_REDIS_URL=server.url, FOREBAY_API_KEYS="alice:a-secret")
        for kind in ("sqlite", "redis"):
            asyncio.run(record(sys.argv[1], kind, folder, server))
