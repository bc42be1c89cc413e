"""Cutting a recording at its pauses, into pieces that Whisper hears at once."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from serve_app.core.request import AUDIO_BYTES_PER_S

# Lengths are in frames of 20 ms.
_FRAMES_PER_S = 50
_FRAME_BYTES = AUDIO_BYTES_PER_S // _FRAMES_PER_S
# Whisper hears 30 s. When sound fills those, it leaves the last sentence for a next time.
_SHORTEST, _LONGEST, _SHORTEST_LAST = 16 * _FRAMES_PER_S, 28 * _FRAMES_PER_S, 2 * _FRAMES_PER_S
_PAUSES = (5, 15, 35)  # a gap inside a word is quiet at the first of these lengths only
_MARGIN = 15  # of quiet, kept around the sound
_INAUDIBLE = 8  # a level, of 32768
_STEADY_RATIO = 2.5  # of the loudest level to the usual quiet one; speech has far more

_Levels = NDArray[np.float64]


@dataclass(frozen=True)
class Piece:
    start_s: float  # in the recording
    samples: bytes
    is_steady: bool  # as a hum or a hiss is

    @property
    def duration_s(self) -> float:
        return len(self.samples) / AUDIO_BYTES_PER_S

    def after(self, time_s: float) -> "Piece | None":
        """What follows the quietest moment near that time of the piece."""
        levels, near = _levels(self.samples), round(time_s * _FRAMES_PER_S)
        if (first := max(near - _MARGIN, 1)) >= len(levels):
            return None
        cut = first + int(_smoothed(levels, _PAUSES[0])[first : near + _MARGIN].argmin())
        return _trimmed(self.start_s, self.samples, levels, cut, len(levels))

    def halves(self) -> list["Piece"]:
        """Cut at the best pause in its middle third."""
        third = len(levels := _levels(self.samples)) // 3
        cut = third + int(_loudness(levels)[third:-third].argmin())
        halves = (_trimmed(self.start_s, self.samples, levels, *it) for it in ((0, cut), (cut, len(levels))))
        return list(filter(None, halves))


def pieces_of(read: Callable[[int, int], bytes]) -> Iterator[Piece]:
    """They never overlap, and only silence is left out. `read` takes a start and a size in bytes."""
    start = 0
    while samples := read(start * _FRAME_BYTES, (_LONGEST + _SHORTEST_LAST) * _FRAME_BYTES):
        levels = _levels(samples)
        if (cut := len(levels)) > _LONGEST:
            # Of two like pauses, the later one makes fewer pieces.
            loudness = _loudness(levels) * np.linspace(1.5, 1, cut)
            cut = _SHORTEST + int(loudness[_SHORTEST:-_SHORTEST_LAST].argmin())
        if piece := _trimmed(start / _FRAMES_PER_S, samples, levels, 0, cut):
            yield piece
        start += cut


def _trimmed(start_s: float, samples: bytes, levels: _Levels, begin: int, cut: int) -> Piece | None:
    """The sound between two frames. Whisper invents words for silence, and times speech from its start."""
    samples, levels = samples[begin * _FRAME_BYTES : cut * _FRAME_BYTES], levels[begin:cut]
    if (loudest := levels.max()) < _INAUDIBLE:
        return None
    quiet = np.percentile(levels, 10)
    loud = np.flatnonzero(levels >= max(_INAUDIBLE, min(2 * quiet, loudest / 10)))
    first, end = max(int(loud[0]) - _MARGIN, 0), int(loud[-1]) + 1 + _MARGIN
    sound = _smoothed(levels[loud[0] : loud[-1] + 1], _PAUSES[0])
    is_steady = bool(sound.max() < _STEADY_RATIO * np.percentile(sound, 20))
    kept = samples[first * _FRAME_BYTES : end * _FRAME_BYTES]
    return Piece(start_s + (begin + first) / _FRAMES_PER_S, kept, is_steady)


def _levels(samples: bytes) -> _Levels:
    """How loud each frame is. A constant offset does not count."""
    values = np.frombuffer(samples, np.int16)
    values = np.pad(values, (0, -len(values) % (_FRAME_BYTES // 2)), "edge")
    return np.asarray(values.reshape(-1, _FRAME_BYTES // 2).std(1, dtype=np.float32), np.float64)


def _loudness(levels: _Levels) -> _Levels:
    """It is lowest in the middle of a long pause."""
    return np.asarray(_INAUDIBLE + np.sum([_smoothed(levels, frames) for frames in _PAUSES], 0))


def _smoothed(levels: _Levels, frames: int) -> _Levels:
    return np.convolve(np.pad(levels, frames // 2, "edge"), np.full(frames, 1 / frames), "valid")
