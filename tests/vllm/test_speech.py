from serve_app.core import hooks
from tests.support.real_models import vllm_model
from tests.support.speech_contract import WHISPER, assert_hears, speech_client


async def test_whisper_hears_also_after_a_sleep(monkeypatch):
    monkeypatch.setattr(hooks, "_lost", {})  # what earlier tests lost is not Whisper's doing
    async with speech_client(vllm_model(WHISPER, slots=4)) as client:
        (engine,) = client.service.backend.engines.values()
        await engine.sleep(keep_weights=True)
        await engine.wake()
        await assert_hears(client, ["webm-with-no-duration"])
