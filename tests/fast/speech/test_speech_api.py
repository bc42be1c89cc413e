"""The audio routes, on the simulated engine. It writes three words a second, which depend on the sound."""

import asyncio
import re
import struct

import numpy as np
import openai
import pytest

from serve_app.config.live import LiveSettings
from serve_app.core.errors import InvalidRequest
from serve_app.core.events import Event, Logprob
from serve_app.core.simulated import EOS_ID
from serve_app.gateway.api.app import create_app
from serve_app.gateway.api.stored import open_stored
from serve_app.gateway.frontend.speech.pieces import pieces_of
from serve_app.gateway.frontend.speech.recording import Recordings
from tests.support.api import CHAT, _connect, open_api
from tests.support.local import simulated_service, until
from tests.support.speech import FORMATS, RATE, bursts, recorded, wav

EARS = {"model": "ears", "task": "transcribe"}
ROUTE = "/v1/audio/transcriptions"
SHORT = wav(bursts(0, 1, 1, 0.3, 1))
LONG = wav(bursts(*[1.5, 26.5] * 2, 1.5, 10))  # three pieces
CHIRP = 8000 * np.sin(np.linspace(20, 50, RATE // 5) ** 2)


@pytest.fixture
async def api():
    async with open_api(EARS, more_models=[{"model": "sim"}]) as api:
        yield api


def post(api, file=SHORT, route=ROUTE, **fields):
    return api.post(route, files={"file": file}, data=fields)


def script(api, *replies):
    """Make the model write these in turn. A number is a timestamp, and with None it runs out of tokens."""
    requests = []

    async def generate(request):
        requests.append(request)
        ids, finish = [], "length" if None in (reply := replies[len(requests) - 1]) else "stop"
        for part in filter(None, reply):
            ids += part.encode() if isinstance(part, str) else [request.prompt_ids[-1] + round(part * 50)]
        ids += [EOS_ID] * (finish == "stop")
        yield Event(ids, finish, [Logprob(-0.1)] * len(ids))

    next(iter(api.service.backend.engines.values())).generate = generate
    return requests


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
async def test_every_format_has_the_same_words_through_the_sdk():
    async with (
        open_api(EARS, sockets=True) as api,
        openai.AsyncOpenAI(base_url=f"{api.base_url}/v1", api_key="none", max_retries=0) as client,
    ):
        asked, create = {"model": "ears", "file": SHORT}, client.audio.transcriptions.create
        plain = await create(**asked, include=["logprobs"])
        verbose = await create(**asked, response_format="verbose_json", timestamp_granularities=["segment"])
        *deltas, done = [event async for event in await create(**asked, stream=True)]
        text, srt, vtt = [await create(**asked, response_format=kind) for kind in ("text", "srt", "vtt")]
        translated = await client.audio.translations.create(**asked, response_format="verbose_json")

    assert plain.text == verbose.text == done.text == "".join(each.delta for each in deltas) == text[:-1]
    assert "".join(each.token for each in plain.logprobs) == f" {plain.text}"
    assert (plain.usage.seconds, done.usage.input_tokens, verbose.duration) == (4, 165, 3.3)
    assert [(each.start, each.end) for each in verbose.segments] == [(0.7, 3.3)]
    assert srt == f"1\n00:00:00,700 --> 00:00:03,300\n{plain.text}\n\n"
    assert vtt == f"WEBVTT\n\n00:00:00.700 --> 00:00:03.300\n{plain.text}\n\n"
    assert translated.language == "english" and translated.text not in ("", plain.text)


async def decoded(file):
    with Recordings(LiveSettings).open("key") as recording:
        await recording.write(file)
        await recording.decode()
        return np.frombuffer(recording.read(0, recording.size_bytes), np.int16).astype(float)


@pytest.mark.parametrize("name", FORMATS)
async def test_each_container_gives_its_sound_at_the_right_time(name):
    late_s = 2 * (name == "video")
    sound = await decoded(recorded(np.r_[np.zeros(RATE // 10), CHIRP], name, starts_s=late_s))
    assert len(sound) / RATE == pytest.approx(late_s + 0.3, abs=0.06)
    start = np.correlate(sound, CHIRP).argmax()
    assert start / RATE == pytest.approx(late_s + 0.1, abs=0.03)
    assert np.corrcoef(sound[start:][: len(CHIRP)], CHIRP)[0, 1] > 0.9


@pytest.mark.parametrize("gains", [(1, 1), (1, -1), (0, 1), (0, 0, 1), (0, 0, 0, 1, 0, 0), (*[0] * 9, 1)])
async def test_no_channel_is_left_out_or_cancels_another(gains):
    sound = await decoded(wav(np.outer(CHIRP, gains)))
    assert np.allclose(sound, CHIRP * np.abs(gains).mean(), atol=2)


@pytest.mark.parametrize("name", ["wav-8-bit", "mp3", "m4a-in-fragments", "flac", "caf", "flv"])
async def test_a_file_that_ends_long_before_its_header_says_is_refused(name):
    file = recorded(bursts(2.5), name)
    with pytest.raises(InvalidRequest, match="cut short"):
        await decoded(file[: len(file) // 3])


@pytest.mark.parametrize("name", ["ogg-opus", "webm-with-no-duration", "flac", "mp3-with-no-length", "aac"])
async def test_a_file_with_a_hole_is_refused(name):
    third = len(file := recorded(bursts(4), name)) // 3
    with pytest.raises(InvalidRequest, match="damaged"):
        await decoded(file[:third] + bytes(third) + file[2 * third :])


@pytest.mark.parametrize("name", ["ogg-opus", "flac"])
async def test_a_file_that_has_lost_its_first_seconds_is_refused(name):
    file = recorded(bursts(6), name)
    with pytest.raises(InvalidRequest, match="damaged"):
        await decoded(file[:9000] + file[len(file) // 2 :] if name == "flac" else file[:999] + file[9000:])


async def test_the_fragments_after_a_damaged_one_are_not_left_out():
    file = recorded(bursts(4), "m4a-in-seconds")
    first, second, rest = file.split(b"moof", 2)
    assert len(await decoded(file + b"\0\1\0\0free" + bytes(2**16 - 8))) / RATE > 4
    with pytest.raises(InvalidRequest, match="damaged"):
        await decoded(first + b"moof" + second[:-4] + bytes(200) + rest[192:])


async def test_a_hole_in_the_second_of_two_joined_mp3_files_is_no_padding():
    long, last = recorded(bursts(30), "mp3"), recorded(bursts(1.8), "mp3")
    with pytest.raises(InvalidRequest, match="damaged"):
        await decoded(long + last[:4000] + bytes(len(last) - 6000) + last[-2000:])


@pytest.mark.parametrize("name", ["webm-with-no-duration", "mp3-with-no-length", "aac", "avi", "ogg-opus"])
async def test_a_download_that_stopped_in_a_file_of_full_size_is_refused(name):
    half = len(file := recorded(bursts(4), name)) // 2
    with pytest.raises(InvalidRequest, match=r"damaged|cut short"):
        await decoded(file[:half] + bytes(half))


@pytest.mark.parametrize("name", ["mp3-with-no-length", "aac"])
async def test_a_tag_with_a_picture_is_no_damage(name):
    file, tag = recorded(bursts(1), name), b"ID3\3\0\0\0\4\0\0" + np.random.default_rng(0).bytes(4 << 14)
    assert 2 < len(await decoded(file + tag + file + tag)) / RATE < 3


@pytest.mark.parametrize("name", ["mp3", "aac"])
async def test_an_ape_tag_or_a_part_of_a_header_at_the_end_is_no_damage(name):
    file, picture = recorded(bursts(1), name), np.random.default_rng(0).bytes(60_000)
    ape = picture + b"APETAGEX" + struct.pack("<II16x", 2000, len(picture) + 32)
    for end in (ape, ape + b"TAG" + bytes(125), b"\xff\xf1"):
        assert len(await decoded(file + end)) / RATE == pytest.approx(1, abs=0.15)


async def test_an_aac_file_whose_rate_changes_gets_no_silences():
    file = recorded(bursts(1), "aac") + recorded(bursts(1), "aac-at-48-khz")
    assert len(await decoded(file)) / RATE == pytest.approx(2, abs=0.15)


async def test_mp3_files_that_were_joined_or_padded_are_whole():
    sentence, short_tag = recorded(bursts(0.2), "mp3-with-no-length"), b"TAG" + bytes(125)
    picture = b"ID3\3\0\0\0\4\0\0" + np.random.default_rng(0).bytes(4 << 14)
    long = recorded(bursts(8), "mp3")

    assert len(await decoded(sentence * 50)) / RATE > 10
    assert len(await decoded(sentence + short_tag + picture + sentence)) / RATE > 0.4
    assert len(await decoded(long + bytes(len(long) // 4))) / RATE == pytest.approx(8, abs=0.2)


async def test_a_file_that_was_written_to_a_pipe_or_joined_is_whole():
    piped = SHORT[:4] + b"\xff" * 4 + SHORT[8:40] + b"\xff" * 4 + SHORT[44:]
    assert len(await decoded(piped)) == round(3.3 * RATE)
    for name in ("mp3", "ogg-opus"):
        assert len(await decoded(recorded(bursts(1), name) * 2)) / RATE == pytest.approx(2, abs=0.1)


async def test_a_playlist_is_not_followed_and_a_bad_file_is_named(api, tmp_path):
    (path := tmp_path / "private.wav").write_bytes(SHORT)
    playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:4\n#EXTINF:4,\n{path}\n#EXT-X-ENDLIST\n"
    unreadable = [
        playlist.encode(),
        f"ffconcat version 1.0\nfile {path}\n".encode(),
        b"Some text.",
        SHORT[:30],
    ]
    for file, why in [
        *((each, "not a recording") for each in unreadable),
        (b"", "empty"),
        (wav([]), "empty"),
    ]:
        error = (await post(api, file)).json()["error"]
        assert why in error["message"] and error["param"] == "file"
    assert (await post(api, SHORT[:-20_001])).status_code == 200  # less than a second is missing
    assert not api.service.recordings.held_bytes


@pytest.mark.parametrize(
    ("limits", "status", "said"),
    [({"audio_bytes": 1000}, 413, "limits.audio_bytes"), ({"audio_s": 1}, 400, "limits.audio_s")],
)
async def test_limits_refuse(limits, status, said):
    async with open_api(EARS, {"limits": limits}) as api:
        for file in (SHORT, recorded(bursts(1.5), "webm-with-no-duration")):
            reply = await post(api, file)
            assert reply.status_code == status and said in reply.text


async def test_a_keys_open_recordings_are_bounded():
    async with open_api(EARS, {"limits": {"open_audio_bytes": 1000}}) as api:
        with api.service.recordings.open("anonymous") as other:
            await other.write(b"RIFF")
            assert "limits.open_audio_bytes" in (await post(api)).text
        assert (await post(api)).status_code == 200


async def test_each_parameter_is_honoured_refused_or_named_as_ignored(api):
    refused = [
        ("language", "klingon"),
        ("temperature", "1.5"),
        ("response_format", "diarized_json"),
        ("timestamp_granularities[]", ["word", "segment"]),
        ("known_speaker_names[]", "Ann"),
        ("langauge", "en"),
        ("model", "sim"),
    ]
    for name, value in refused:
        assert (await post(api, **{name: value})).json()["error"]["param"] == name.removesuffix("[]")
    assert (await post(api, stream="true", response_format="srt")).status_code == 400
    assert "serves speech to text" in (await CHAT.post(api, model="ears")).text

    unheeded = {"chunking_strategy[type]": "server_vad", "include[]": "logprobs", "prompt": "x" * 3000}
    reply = await post(api, response_format="text", **unheeded)
    assert reply.headers["x-forebay-ignored"] == "chunking_strategy, include, prompt.start"
    for given in ({"language": "de-AT"}, {"language": "German"}, {"languages[]": ["de", "fr"]}):
        assert (await post(api, **given)).json()["languages"] == [{"code": "de"}]
    requests = script(api, ["Hi", 2.6])
    await post(api, language="en", prompt="Ann <|end|>", temperature="0.3", **{"keywords[]": ["Bo", "Cy"]})
    assert bytes(requests[0].prompt_ids[1:-4]) == b" Ann <|end|> Bo, Cy"
    assert requests[0].sampling.temperature == 0.3


async def test_silence_reaches_no_model_and_gives_no_text(api):
    requests = script(api)
    assert (await post(api, wav(np.full(40 * RATE, 500)))).json()["text"] == ""
    assert not requests


@pytest.mark.parametrize(
    ("replies", "text"),
    [
        ([[" One", 1.1, 1.1], [" two", 1.2]], "One two"),  # it says that speech goes on
        ([[" One", 1.1, 1.1, " tw", None], [" two", 1.2]], "One two"),  # it runs out of tokens
        ([[" so" * 100, None], [" One two", 2.6]], "One two"),  # it loops
        ([[" One", 1.1, 1.1, " two"]], "One two"),
    ],
)
async def test_words_that_a_first_pass_misses_are_heard_again(api, replies, text):
    requests = script(api, *replies)
    assert (await post(api, wav(bursts(*[0.3, 0.2] * 6)), language="en")).json()["text"] == text
    assert len(requests) == len(replies)


async def test_a_piece_whose_one_segment_runs_out_of_tokens_is_heard_in_halves(api):
    requests = script(api, [" One tw", None], [" One", 5], [" two", 5])
    assert (await post(api, wav(bursts(5, 0.2, 5)), language="en")).json()["text"] == "One two"
    assert requests[1].audio + requests[2].audio == requests[0].audio


async def test_speech_under_steady_noise_is_heard_to_its_end_and_its_segments_do_not_overlap(api):
    script(api, [" One", 1.2, 1.2], [" two", 2.9])
    sound = bursts(4) * np.where(np.arange(4 * RATE) // (RATE // 10) == 10, 0.7, 1)
    reply = (await post(api, wav(sound), language="en", response_format="verbose_json")).json()
    assert reply["text"] == "One two" and reply["segments"][0]["end"] <= reply["segments"][1]["start"]


async def test_a_subtitles_text_stays_text(api):
    script(api, *[[" <b> -->\n\n&", " a", 2.6]] * 2)
    assert (await post(api, language="en", response_format="vtt")).text.endswith(
        "&lt;b&gt; --&gt; &amp; a\n\n"
    )
    assert (await post(api, language="en", response_format="srt")).text.count("-->") == 1


@pytest.mark.parametrize("seed", range(4))
def test_pieces_end_in_pauses_and_hold_every_sound_once(seed):
    lengths_s = np.random.default_rng(seed).uniform((0.2, 0.12), (6, 3 * seed + 0.3), (30, 2))
    sound = bursts(*lengths_s.ravel())
    data = sound.tobytes()
    heard = np.zeros(len(sound), np.int16)
    for piece in pieces_of(lambda start, size: data[start : start + size]):
        samples = np.frombuffer(piece.samples, np.int16)
        heard[round(piece.start_s * RATE) :][: len(samples)] += samples
        assert piece.duration_s <= 28 and not samples[-100:].any()
    assert np.array_equal(heard, sound)


async def test_pieces_run_on_all_replicas_and_a_lost_one_changes_no_word():
    model = EARS | {"slots": 1, "simulated": {"step_ms": 3}}
    async with open_api(model, {"scaling": {"ears": {"min_replicas": 2}}}) as api:
        engines = list(api.service.backend.engines.values())
        asking = asyncio.create_task(post(api, LONG, language="en", response_format="srt"))
        await until(lambda: all(each.stats().kv_used_tokens > 5 for each in engines))
        await engines[0].close()
        interrupted, calm = await asking, await post(api, LONG, language="en", response_format="srt")
    assert interrupted.text == calm.text and len(re.findall("-->", calm.text)) == 3


async def test_minutes_are_priced_and_held_to_a_budget(tmp_path):
    live = {"prices": {"ears": {"minute": 60}}, "shares": {"anonymous": {"cost_per_day": 6}}}
    async with (
        simulated_service(EARS, live, jobs={"path": str(tmp_path / "jobs.db")}) as service,
        open_stored(service) as stored,
        _connect(create_app(service, stored), sockets=False) as api,
    ):
        files = (LONG, SHORT, SHORT, SHORT)
        assert [(await post(api, file, user="ann")).status_code for file in files] == [429, 200, 200, 429]
        query = {"start_time": int(service.ledger.clock()), "group_by": "user_id"}
        page = (await api.get("/v1/organization/usage/audio_transcriptions", params=query)).json()
    (row,) = page["data"][-1]["results"]
    assert [row[name] for name in ("user_id", "num_model_requests", "seconds", "cost")] == ["ann", 2, 8, 8]
