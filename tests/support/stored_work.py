"""Stored work of each kind, which a test can hold back."""

import asyncio
from dataclasses import replace

from tests.support.jobs import QUICK, batch_line, eventually, job_input

STEADY = replace(QUICK, write_events=1024)
INSTANT = {"context_tokens": 4096, "simulated": {"step_ms": 0}}


class Valve:
    """Holds every generation of a gateway back until it is opened."""

    def __init__(self, api):
        self.open, self.waiting, run = asyncio.Event(), 0, api.service.backend.run

        async def held(*request):
            self.waiting += 1
            try:
                await self.open.wait()
            finally:
                self.waiting -= 1
            await run(*request)

        api.service.backend.run = held


async def one_of_each(api):
    response = (await api.respond(background=True)).json()["id"]
    return await api.jobs.run(job_input(2)), response, await api.start([batch_line("a", 2)])


async def endings(api, job, response, batch):
    async def ended(path):
        status = (await api.http.get(path)).json()["status"].lower()
        return status in ("completed", "incomplete", "cancelled", "failed") and status

    paths = f"/v2/e/status/{job}", f"/v1/responses/{response}", f"/v1/batches/{batch}"
    return [await eventually(lambda path=path: ended(path)) for path in paths]
