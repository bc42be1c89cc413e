"""vLLM's streaming loader, reading from a real S3 server."""

from huggingface_hub import constants

from serve_app.config.model import ModelSettings
from serve_app.core.request import Request, Sampling
from serve_app.engines import create_engine
from serve_app.models.hub import with_local_files
from serve_app.models.versions import pinned
from tests.support.real_models import greedy_ids, reference
from tests.support.s3_server import S3Server
from tests.support.tiny_model import save_tiny_model, tiny_settings


async def test_streamed_weights_give_the_same_tokens_and_stay_off_the_disk(tmp_path, monkeypatch):
    save_tiny_model(folder := tmp_path / "tiny")
    monkeypatch.setattr(constants, "HF_HOME", str(cache := tmp_path / "node"))
    sampling = Sampling(temperature=0, ignore_eos=True)
    request = Request(model="tiny", id="1", prompt_ids=[5, 6, 7], max_tokens=6, sampling=sampling)

    with S3Server(tmp_path) as server:
        for name, value in (server.variables | {"RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING": "0"}).items():
            monkeypatch.setenv(name, value)
        settings = tiny_settings(server.upload(folder, "tiny"), {"load_format": "runai_streamer"})
        engine = create_engine(with_local_files(pinned(ModelSettings(**settings), {})))
        try:
            await engine.start()
            token_ids = [each async for event in engine.generate(request) for each in event.token_ids]
        finally:
            await engine.close()

    assert token_ids == greedy_ids(reference(str(folder)), request.prompt_ids, 6)
    assert list(cache.rglob("config.json")) and not list(cache.rglob("*.safetensors"))
