"""`forebay runpod-worker` under the SDK's real worker loop, against a stand-in for the platform."""

import asyncio
import os
import subprocess
import sys
from collections import defaultdict
from contextlib import asynccontextmanager

import psutil
import pytest
from fastapi import FastAPI, Request, Response
from huggingface_hub import constants

from tests.support.jobs import job_input, outcome, text_of
from tests.support.local import serve_http, until
from tests.support.programs import ROOT
from tests.support.real_models import SMOL

COMMAND = [sys.executable, "-m", "serve_app", "runpod-worker"]
# Without the two skips, the SDK contacts a public address when it starts.
LOCAL = {
    "RUNPOD_SKIP_AUTO_SYSTEM_CHECKS": "true",
    "RUNPOD_SKIP_GPU_CHECK": "true",
    "RUNPOD_POD_ID": "pod",
    "NO_PROXY": "127.0.0.1",
    "CUDA_VISIBLE_DEVICES": "",
    "PYTHONPATH": str(ROOT),
}


def environment(**variables):
    return {**{k: v for k, v in os.environ.items() if not k.startswith("RUNPOD_")}, **LOCAL, **variables}


class Platform:
    def __init__(self):
        self.queue, self.stops, self.results, self.streams = [], [], {}, defaultdict(list)
        self.most_asked = 0
        self.app = app = FastAPI()

        @app.get("/job-take/{worker}")
        @app.get("/job-take-batch/{worker}")
        async def take(batch_size: int = 1):
            self.most_asked = max(self.most_asked, batch_size)
            await asyncio.sleep(0.1)
            jobs, self.queue = self.queue[:batch_size], self.queue[batch_size:]
            return (jobs if batch_size > 1 else jobs[0]) if jobs else Response(status_code=204)

        @app.get("/job-stop/{worker}")
        async def stop():
            stops, self.stops = self.stops, []
            return {"jobsToStop": stops} if stops else Response(status_code=204)

        @app.post("/job-stream/{job_id}")
        async def stream(job_id: str, request: Request):
            self.streams[job_id].append((await request.json())["output"])

        @app.post("/job-done/{job_id}")
        async def done(job_id: str, request: Request):
            self.results[job_id] = await request.json()

    def add(self, **inputs):
        self.queue += [{"id": job_id, "input": job} for job_id, job in inputs.items()]


@asynccontextmanager
async def worker(folder, *arguments, **variables):
    platform = Platform()
    async with serve_http(platform.app) as url:
        hooks = {"GET_JOB": "job-take", "POST_STREAM": "job-stream", "POST_OUTPUT": "job-done"}
        variables |= {f"RUNPOD_WEBHOOK_{name}": f"{url}/{path}/$ID?x=1" for name, path in hooks.items()}
        with (folder / "log").open("w") as log:
            process = subprocess.Popen(
                [*COMMAND, *arguments], env=environment(**variables), cwd=folder, stdout=log, stderr=log
            )
        try:
            await until(lambda: platform.most_asked or process.poll() is not None, 400)
            assert process.poll() is None
            yield platform, process
        finally:
            process.kill()
            process.wait()
            print((folder / "log").read_text())


async def test_the_worker_serves_a_real_model_and_stops_on_sigterm(tmp_path):
    variables = {
        "MODEL_NAME": SMOL,
        "MAX_CONCURRENCY": "7",
        "DEFAULT_BATCH_SIZE": "3",
        # The model is found only if MODEL_BASE_PATH wins.
        "HF_HUB_CACHE": str(tmp_path / "unused"),
        "MODEL_BASE_PATH": constants.HF_HUB_CACHE,
    }
    async with worker(tmp_path, **variables) as (platform, process):
        question = job_input(12, prompt="What is the capital of France?") | {"apply_chat_template": True}
        platform.add(empty={}, whole=question, streamed=question | {"stream": True})
        await until(lambda: len(platform.results) == 3, 200)
        children = [child.name() for child in psutil.Process(process.pid).children(recursive=True)]
        process.terminate()
        await until(lambda: process.poll() is not None, 60)

    whole, streamed = (platform.results[job_id]["output"] for job_id in ("whole", "streamed"))
    assert platform.results["empty"] == {"error": "Must specify prompt or messages"}
    assert "Paris" in text_of(whole)
    assert outcome(streamed) == outcome(whole)
    assert (platform.streams["streamed"], len(streamed[0])) == (streamed, 3)
    assert (platform.most_asked, process.returncode) == (7, 0)
    assert "raylet" not in children
    assert "Paris" not in (tmp_path / "log").read_text()
    assert not (tmp_path / "unused").exists()


async def test_a_job_that_the_platform_stops_frees_its_slot(tmp_path):
    config = (ROOT / "configs" / "sim-fixed.yaml").read_text().replace("slots: 256", "slots: 1")
    (tmp_path / "config.yaml").write_text(config)
    async with worker(tmp_path, "config.yaml") as (platform, _):
        platform.add(endless=job_input(100_000, batch_size=1))
        await until(lambda: platform.streams["endless"], 60)
        platform.add(next=job_input())
        platform.stops.append("endless")

        await until(lambda: platform.results, 60)

    assert list(platform.results) == ["next"]


@pytest.mark.parametrize(
    ("variables", "cause"),
    [({"MODEL_NAME": ""}, "MODEL_NAME"), ({"MODEL_NAME": SMOL}, "not a RunPod worker")],
)
def test_a_worker_that_cannot_start_says_why_in_one_line(tmp_path, variables, cause):
    result = subprocess.run(
        COMMAND, env=environment(**variables), cwd=tmp_path, capture_output=True, text=True
    )

    (message,) = result.stderr.splitlines()
    assert (result.returncode, cause in message) == (1, True)
