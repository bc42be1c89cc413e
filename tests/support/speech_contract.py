"""What Whisper must do on every real engine, through OpenAI's SDK."""

import asyncio
from contextlib import asynccontextmanager

import numpy as np
import openai

from serve_app.config.live import LiveSettings
from serve_app.config.settings import Settings
from serve_app.engines import create_engine
from serve_app.gateway.api.app import create_app
from serve_app.local import local_service
from tests.support.local import serve_http
from tests.support.speech import SPOKEN_RATE, recorded, spoken, wav, words

WHISPER = "openai/whisper-tiny"
SAID = "Our manager discovered the computer in the morning."


@asynccontextmanager
async def speech_client(model, replicas=1):
    """The settings give no task. The client has `.service`."""
    live = LiveSettings(scaling={"ears": {"min_replicas": replicas}})
    async with (
        local_service(Settings(models=[model | {"name": "ears"}]), live, create_engine) as service,
        serve_http(create_app(service)) as url,
        openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client,
    ):
        client.service = service
        yield client


async def assert_hears(client, formats):
    def hear(file, route=client.audio.transcriptions, **options):
        return route.create(model="ears", file=file, response_format="verbose_json", **options)

    sound = spoken(SAID)
    files = [wav(sound, SPOKEN_RATE), *(recorded(sound, name, SPOKEN_RATE) for name in formats)]
    for heard in await asyncio.gather(*(hear(file, language="en") for file in files)):
        assert words(heard.text) == words(SAID)

    late = await hear(wav(np.r_[np.zeros(40 * SPOKEN_RATE), sound], SPOKEN_RATE), prompt="good day.")
    assert (late.language, words(late.text)) == ("english", words(SAID))
    assert 39.5 < late.segments[0].start < 40.1 and 42.5 < late.segments[-1].end <= late.duration

    german = wav(spoken("Guten Morgen. Ich habe heute keine Zeit.", "de"), SPOKEN_RATE)
    heard, translated = await hear(german), await hear(german, client.audio.translations)
    assert heard.language == "german" and "keine Zeit" in heard.text and "time" in words(translated.text)

    assert (await hear(wav(np.random.default_rng(0).normal(0, 30, 80_000)), language="en")).text == ""
    assert not client.service.backend.status().lost_hooks
