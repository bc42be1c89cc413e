"""A long recording, on one simulated replica and on two."""

import asyncio
import io
import wave
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

from load.bench.result import Count, Figure, Result, Rounds, in_turn, medians, paired_ratio
from load.client import LoadError
from serve_app.config.live import LiveSettings
from serve_app.config.settings import Settings
from serve_app.core.request import SAMPLE_RATE
from serve_app.engines import create_engine
from serve_app.gateway.api.app import create_app
from serve_app.local import local_service

_CHUNK_BYTES = 2**18


async def speech(rounds: Rounds = 3, minutes: Count = 10, slots: Count = 4, step_ms: float = 20) -> Result:
    """The time from an upload to its transcript, with one simulated replica and two, with no Ray."""
    model = {"model": "ears", "engine": "simulated", "task": "transcribe", "slots": slots}
    settings = Settings.model_validate({"models": [model | {"simulated": {"step_ms": step_ms}}]})
    form, replies = _form(minutes * 60), set[bytes]()

    async def seconds(replicas: int) -> float:
        live = LiveSettings.model_validate({"scaling": {"ears": {"min_replicas": replicas}}})
        async with local_service(settings, live, create_engine) as service:
            await _post(app := create_app(service), _form(1))  # the first request starts the decoder
            start = perf_counter()
            replies.add(await _post(app, form))
            return perf_counter() - start

    runs = await in_turn({"one replica": partial(seconds, 1), "two replicas": partial(seconds, 2)}, rounds)
    ratio = Figure("two against one", paired_ratio(runs["two replicas"], runs["one replica"]), at_most=0.6)
    same = Figure("different transcripts", len(replies) - 1, at_most=0, promise=True)
    return Result([*medians(runs, "s"), ratio, same], runs)


def _form(length_s: int) -> bytes:
    """Noise in place of sentences of 1 to 6 s, with pauses between them."""
    draw = np.random.default_rng(0)
    sound, at_s = draw.integers(-6000, 6000, length_s * SAMPLE_RATE, np.int16), 0.0
    while (at_s := at_s + draw.uniform(1, 6)) < length_s:
        sound[int(at_s * SAMPLE_RATE) :][: int(draw.uniform(0.2, 0.8) * SAMPLE_RATE)] = 0
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        writer.writeframes(sound.tobytes())
    header = b'--cut\r\nContent-Disposition: form-data; name="file"; filename="a.wav"\r\n\r\n'
    return header + file.getvalue() + b"\r\n--cut--\r\n"


async def _post(app: Any, form: bytes) -> bytes:
    starts, sent = iter(range(0, len(form), _CHUNK_BYTES)), list[dict[str, Any]]()

    async def receive() -> dict[str, Any]:
        if (at := next(starts, None)) is None:
            return await asyncio.Future()
        more = at + _CHUNK_BYTES < len(form)
        return {"type": "http.request", "body": form[at : at + _CHUNK_BYTES], "more_body": more}

    async def send(message: dict[str, Any]) -> None:
        sent.append(message)

    scope = {"type": "http", "method": "POST", "path": "/v1/audio/transcriptions", "query_string": b""}
    await app(scope | {"headers": [(b"content-type", b"multipart/form-data; boundary=cut")]}, receive, send)
    if sent[0]["status"] != 200:
        raise LoadError(f"The transcription got status {sent[0]['status']}: {sent[1]['body'].decode()}")
    return bytes(sent[1]["body"])
