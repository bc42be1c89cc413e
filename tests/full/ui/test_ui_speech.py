"""The playground of a speech model."""

import io
import math
import wave
from array import array

import pytest
from playwright.async_api import expect

from tests.support.browser import button

pytestmark = pytest.mark.asyncio(loop_scope="session")


def tone():
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, 16_000, 0, "NONE", ""))
        sound.writeframes(array("h", (int(9000 * math.sin(at / 6)) for at in range(32_000))))
    return file.getvalue()


async def test_a_speech_model_takes_a_file_or_the_microphone(page, site):
    async def choose(name, data):
        async with page.expect_file_chooser() as chooser:
            await button(page, "Choose a file").press("Enter")
        await (await chooser.value).set_files({"name": name, "mimeType": "audio/wav", "buffer": data})

    direct = await site.api.post("/v1/audio/transcriptions", data={"model": "ears"}, files={"file": tone()})
    await site.open(page)
    await page.locator("#model").select_option("ears")
    await expect(page.get_by_label("Message")).to_be_hidden()

    await choose("notes.wav", b"These are no sounds.")
    await expect(page.locator("#speech-error")).not_to_be_empty()
    await choose("tone.wav", tone())
    await expect(page.locator("#heard")).to_have_text(direct.json()["text"])

    await button(page, "Record").click()
    await expect(page.locator("#speech-note")).to_have_text("Recording…")
    await page.wait_for_timeout(700)
    await button(page, "Stop and transcribe").click()
    await expect(page.locator("#speech-note")).to_contain_text("Transcribed the recording")
