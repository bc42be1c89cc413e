"""Sleep on a real GPU, with the shares that a host would grant. vLLM's CPU worker ignores a sleep."""

import os
import time
from contextlib import AsyncExitStack

import pytest

from serve_app.config.model import ModelSettings
from serve_app.core.gpus import Gpu, Grant
from serve_app.engines.gpus import gpu_memory
from serve_app.sizing.footprint import footprint
from tests.support.real_models import MINILM, ON_GPU, SMOL, embed_request, started

pytestmark = pytest.mark.skipif(not ON_GPU, reason="It needs a GPU.")
SLACK = 0.02


@pytest.mark.parametrize("engine", ["vllm", "transformers"])
async def test_models_keep_to_their_shares_awake_and_asleep(engine, tmp_path, record_property):
    gpu = Gpu(os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0], str(tmp_path))
    total_bytes = gpu_memory(gpu).total_bytes
    total_gib = total_bytes / 2**30

    def free_share():
        return gpu_memory(gpu).free_bytes / total_bytes

    async def start(**settings):
        settings |= {"engine": engine, "gpus_per_replica": 1}
        need = footprint(ModelSettings(**settings), total_bytes, neighbours=1)
        return await stack.enter_async_context(started(settings, grant=Grant((gpu,), need))), need

    async def seconds(step):
        began_s = time.perf_counter()
        await step
        return time.perf_counter() - began_s

    async with AsyncExitStack() as stack:
        empty = free_share()
        embedder, small = await start(model=MINILM, task="embed")
        vector = await embedder.engine.embed(text := embed_request(embedder.encode("A forebay")))
        beside = free_share()
        assert empty - beside < small.share + SLACK
        chat, need = await start(model=SMOL)
        reply = await chat.ids(chat.request())

        for keep_weights in (True, False):
            awake = beside - free_share()
            assert awake < need.share + SLACK
            sleep_s = await seconds(chat.engine.sleep(keep_weights=keep_weights))
            asleep = beside - free_share()
            assert await embedder.engine.embed(text) == pytest.approx(vector, abs=1e-3)
            wake_s = await seconds(chat.engine.wake())

            record_property(
                f"{engine}, weights {'kept' if keep_weights else 'dropped'}",
                f"sleeps in {sleep_s:.2f} s, wakes in {wake_s:.2f} s, "
                f"holds {awake * total_gib:.2f} GiB awake and {asleep * total_gib:.2f} asleep",
            )
            assert asleep < min(awake, need.asleep_share + SLACK)
            assert await chat.ids(chat.request()) == reply
