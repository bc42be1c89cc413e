"""What a wake of the Transformers engine keeps, and what it refuses."""

import asyncio
import shutil
from pathlib import Path

import pytest
from msgspec.structs import replace

from serve_app.config.model import ModelSettings
from serve_app.core.adapters import Adapter
from serve_app.core.errors import EngineDied, StartFailed
from serve_app.core.gpus import Gpu, Grant
from serve_app.engines import create_engine
from tests.support.adapters import make_adapter
from tests.support.real_models import started
from tests.support.tiny_model import save_tiny_model


async def test_a_wake_keeps_adapters_and_refuses_weights_that_have_changed(tmp_path):
    from safetensors.torch import load_file, save_file

    folder = save_tiny_model(tmp_path / "model")
    tuned = make_adapter(folder, tmp_path / "adapter", seed=0)
    settings, grant = (
        {"model": folder, "engine": "transformers", "lora": True},
        Grant((Gpu("logical", str(tmp_path)),)),
    )
    async with started(settings, grant=grant) as subject:
        with pytest.raises(StartFailed, match="Out of memory on GPU"):
            await create_engine(ModelSettings(**settings), grant).start()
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
