import asyncio
import os
from difflib import SequenceMatcher

import openai
import pytest

from tests.support.local import until
from tests.support.speech import SPOKEN_RATE, sentences, spoken, wav, words
from tests.support.speech_contract import SAID, WHISPER, assert_hears, speech_client

MODEL = {"model": WHISPER, "engine": "transformers", "slots": 1}
# The fast tests show that the other depths and layouts of these decode to the same sound.
CONTAINERS = ["mp3", "m4a-index-last", "ogg-opus", "webm-with-no-duration", "flac"]
SENTENCES = int(os.environ.get("FOREBAY_TEST_SENTENCES", "12"))  # 200 make ten minutes


async def test_whisper_hears_every_container_after_a_sleep_and_a_killed_replica_costs_no_words():
    said = " ".join(sentences(SENTENCES))
    async with speech_client(MODEL, replicas=2) as client:
        file, engines = wav(spoken(said), SPOKEN_RATE), list(client.service.backend.engines.values())
        for engine in engines:
            await engine.sleep(keep_weights=False)
            await engine.wake()
        await assert_hears(client, CONTAINERS)

        asking = asyncio.create_task(
            client.audio.transcriptions.create(model="ears", file=file, language="en")
        )
        await until(lambda: engines[0].stats().kv_used_tokens > 20)
        await engines[0].close()
        heard = await asking
    # So small a model mishears some words. Those that it loses or repeats have nothing in their place.
    right, got = words(said), words(heard.text)
    edits = SequenceMatcher(None, right, got, autojunk=False).get_opcodes()
    wrong = [(right[a:b], got[c:d]) for kind, a, b, c, d in edits if kind != "equal"]
    print(f"{heard.usage.seconds} s and {len(right)} words, of which misheard:", wrong)
    assert all(ours and theirs and abs(len(ours) - len(theirs)) <= 1 for ours, theirs in wrong)


async def test_an_english_only_model_has_other_tokens_and_refuses_other_languages():
    async with speech_client(MODEL | {"model": f"{WHISPER}.en"}) as client:
        asked = {"model": "ears", "file": wav(spoken(SAID), SPOKEN_RATE)}
        assert words((await client.audio.transcriptions.create(**asked)).text) == words(SAID)
        with pytest.raises(openai.BadRequestError, match="does not know the language 'de'"):
            await client.audio.transcriptions.create(**asked, language="de")
        with pytest.raises(openai.BadRequestError, match="not trained to translate"):
            await client.audio.translations.create(**asked)
