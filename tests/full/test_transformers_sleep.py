"""The Transformers engine's sleep, with real models on a logical GPU."""

import asyncio
import shutil
from contextlib import AsyncExitStack
from pathlib import Path

import psutil
import pytest
from msgspec.structs import replace

from serve_app.config.model import ModelSettings
from serve_app.core.adapters import Adapter
from serve_app.core.errors import EngineDied, StartFailed
from serve_app.core.gpus import Gpu, Grant
from serve_app.engines.gpus import gpu_memory
from serve_app.models.hub import weights_bytes
from serve_app.sizing.footprint import footprint
from tests.support.adapters import make_adapter
from tests.support.real_models import MINILM, SMOL, embed_request, started
from tests.support.tiny_model import save_tiny_model

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"


async def test_three_models_share_a_gpu_and_a_sleep_frees_the_weights(tmp_path):
    gpu = Gpu("logical", str(tmp_path))

    def start(model, task):
        settings = {"model": model, "task": task, "engine": "transformers", "gpus_per_replica": 1}
        return started(settings, grant=Grant((gpu,), footprint(ModelSettings(**settings), None, 2)))

    async with AsyncExitStack() as stack:
        chat = await stack.enter_async_context(start(SMOL, "generate"))
        reply = await chat.ids(chat.request())
        with pytest.raises(StartFailed, match="Out of memory on GPU"):
            await stack.enter_async_context(start(MINILM, "embed"))

        awake_bytes = psutil.Process().memory_info().rss
        await chat.engine.sleep(keep_weights=True)
        # They are stored in 16 bits, and loaded in 32.
        freed_bytes = awake_bytes - psutil.Process().memory_info().rss
        assert freed_bytes > 0.9 * 2 * weights_bytes(ModelSettings(model=SMOL))
        assert gpu_memory(gpu).free_bytes == gpu_memory(gpu).total_bytes

        embedder = await stack.enter_async_context(start(MINILM, "embed"))
        reranker = await stack.enter_async_context(start(RERANKER, "rerank"))
        for small, method in ((embedder, "pooled"), (reranker, "score")):
            request = embed_request(small.encode("A forebay"), method)
            vector = await small.engine.embed(request)
            await small.engine.sleep(keep_weights=False)
            await small.engine.wake()
            assert await small.engine.embed(request) == vector
            await small.engine.sleep(keep_weights=True)

        await chat.engine.wake()
        assert await chat.ids(chat.request()) == reply


async def test_a_wake_keeps_adapters_and_refuses_weights_that_have_changed(tmp_path):
    from safetensors.torch import load_file, save_file

    folder = save_tiny_model(tmp_path / "model")
    tuned = make_adapter(folder, tmp_path / "adapter", seed=0)
    async with started({"model": folder, "engine": "transformers", "lora": True}) as subject:
        await subject.engine.load_adapter("tuned", Path(tuned))
        requests = subject.request(), replace(subject.request(), adapter=Adapter("tuned", "tuned", tuned))
        plain, adapted = await subject.all_ids(*requests)

        await subject.engine.sleep(keep_weights=False)
        late = asyncio.create_task(subject.engine.load_adapter("late", Path(tuned)))
        await subject.engine.wake()
        await late
        assert await subject.all_ids(*requests) == [plain, adapted]
        assert (
            await subject.ids(replace(subject.request(), adapter=Adapter("late", "late", tuned))) == adapted
        )
        assert plain != adapted

        await subject.engine.sleep(keep_weights=False)
        weights = load_file(path := Path(folder, "model.safetensors"))
        save_file({name: 2 * weight for name, weight in weights.items()}, tmp_path / "other")
        shutil.move(tmp_path / "other", path)
        with pytest.raises(EngineDied, match="did not answer as it did"):
            await subject.engine.wake()
        assert not subject.engine.stats().alive
