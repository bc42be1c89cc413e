"""Sounds for tests, and the files that people record them in."""

import io
import math
import random
import re
import subprocess
import wave

import av
import numpy as np

from tests.support.programs import need

RATE = 16_000
# By name: the container, the codec, the rate, the channels and the container's options.
FORMATS = {
    "wav-8-bit": ("wav", "pcm_u8", 22_050, "mono", {}),
    "wav-24-bit-stereo": ("wav", "pcm_s24le", 44_100, "stereo", {}),
    "wav-float": ("wav", "pcm_f32le", 96_000, "mono", {}),
    "mp3": ("mp3", "libmp3lame", 44_100, "stereo", {}),
    "m4a-index-last": ("ipod", "aac", 44_100, "mono", {}),
    "m4a-in-fragments": ("mp4", "aac", 48_000, "mono", {"movflags": "frag_keyframe+empty_moov"}),
    "ogg-opus": ("ogg", "libopus", 48_000, "mono", {}),
    "webm-with-no-duration": ("webm", "libopus", 48_000, "mono", {"live": "1"}),
    "flac": ("flac", "flac", 48_000, "stereo", {}),
    "video": ("mp4", "aac", 44_100, "stereo", {}),
}
RARE_FORMATS = {
    "aac": ("adts", "aac", RATE, "mono", {}),
    "aac-at-48-khz": ("adts", "aac", 48_000, "mono", {}),
    "m4a-in-seconds": ("mp4", "aac", RATE, "mono", {"movflags": "empty_moov", "frag_duration": "1000000"}),
    "avi": ("avi", "libmp3lame", RATE, "mono", {}),
    "caf": ("caf", "pcm_s16le", RATE, "mono", {}),
    "flv": ("flv", "libmp3lame", 22_050, "mono", {}),
    "mp3-with-no-length": ("mp3", "libmp3lame", RATE, "mono", {"write_xing": "0"}),
}
_PEOPLE = ["The doctor", "My brother", "The teacher", "Our manager", "The student", "My sister"]
_DEEDS = ["opened", "described", "remembered", "discovered", "ordered", "delivered"]
_THINGS = ["the computer", "the window", "the television", "the newspaper", "the piano", "the picture"]
_TIMES = ["yesterday", "on Saturday", "in the morning", "in September", "after dinner", "last summer"]


def wav(samples, rate=RATE):
    """With several channels, each has a column."""
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((math.prod(np.shape(samples)[1:]), 2, rate, 0, "NONE", ""))
        sound.writeframes(np.asarray(samples).astype(np.int16).tobytes())
    return file.getvalue()


def recorded(samples, name, rate=RATE, *, starts_s=0):
    """The file of one of the formats. In a video the sound may start late."""
    kind, codec, stored_rate, layout, options = (FORMATS | RARE_FORMATS)[name]
    with av.open(file := io.BytesIO(), "w", kind, container_options=options) as container:
        sound = container.add_stream(codec, stored_rate, layout=layout)
        if name == "video":
            pictures = container.add_stream("mpeg4", 1, width=32, height=32)
            container.mux(pictures.encode(av.VideoFrame.from_ndarray(np.zeros((32, 32, 3), np.uint8))))
            container.mux(pictures.encode(None))
        frame = av.AudioFrame.from_ndarray(np.asarray(samples).astype(np.int16)[None], "s16", "mono")
        frame.sample_rate, frame.pts = rate, starts_s * rate
        container.mux([*sound.encode(frame), *sound.encode(None)])
    return file.getvalue()


def bursts(*lengths_s):
    """Noise and silence in turn, of these lengths."""
    draw = np.random.default_rng(0).integers
    parts = [draw(-6000, 6000, round(RATE * each)) * (at % 2 == 0) for at, each in enumerate(lengths_s)]
    return np.concatenate(parts).astype(np.int16)


SPOKEN_RATE = 22_050


def spoken(text, voice="en-us"):
    command = [need("espeak-ng"), "-v", voice, "-s", "150", "--stdout", text]
    return np.frombuffer(subprocess.run(command, capture_output=True, check=True).stdout[44:], np.int16)


def sentences(count, seed=0):
    choose = random.Random(seed).choice
    return [" ".join(map(choose, (_PEOPLE, _DEEDS, _THINGS, _TIMES))) + "." for _ in range(count)]


def words(text):
    return re.findall(r"\w+", text.lower())
