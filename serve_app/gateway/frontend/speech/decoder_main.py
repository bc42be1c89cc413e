"""The process that runs FFmpeg, which an upload can crash or keep busy for ever. It imports none of Forebay.

For each recording it is sent three descriptors: the upload, a file for the samples, and a socket for the
answer. It forks a child that can open nothing else, and whose memory and CPU time are limited.
"""

import json
import os
import pkgutil
import resource
import select
import signal
import socket
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from typing import Any, BinaryIO

import av

# Left out are the formats that name other files or URLs, such as playlists.
_FORMATS = "aac,ac3,aiff,amr,asf,au,avi,caf,eac3,flac,flv,matroska,mov,mp3,mpeg,mpegts,ogg,w64,wav"
_MEMORY_BYTES = 2 * 2**30
_CPU_S, _SLOWEST_PACE = 20, 20  # it gets so many seconds, and one more for each so many of sound
_LEAST_GAP_S, _MOST_GAP_S = 0.2, 3600  # a shorter one is jitter, and a longer one a clock that was reset
_DAMAGED_PACKETS, _DAMAGED_SHARE = 2, 0.02  # a tag between joined files, or a cut end, looks like damage


class _Refused(Exception):
    """Its arguments are the answer."""


def _open(upload: BinaryIO) -> tuple[Any, Any]:
    upload.seek(0)
    options = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
    container = av.open(upload, "r", container_options=options, metadata_errors="ignore")
    if (stream := container.streams.best("audio")) is None:
        raise _Refused("no_sound")
    return container, stream


def _length_s(upload: BinaryIO, most_s: float) -> float:
    """From the packets, which is quick. A header may have no length, or a wrong one."""
    container, stream = _open(upload)
    ticks, tick_s = 0, float(stream.time_base)
    for packet in container.demux(stream):
        if (ticks := ticks + (packet.duration or 0)) * tick_s > most_s + 1:
            raise _Refused("too_long", max(ticks * tick_s, (container.duration or 0) / av.time_base))
    return ticks * tick_s


def _frames(container: Any, stream: Any) -> Iterator[Any]:
    packets = damaged = 0
    for packet in container.demux(stream):
        packets += 1
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            damaged += 1
    if damaged > _DAMAGED_PACKETS + _DAMAGED_SHARE * packets:
        raise _Refused("damaged")


def _samples(upload: BinaryIO, rate: int) -> Iterator[bytes]:
    """Gaps become silence, so that times are those at which a player plays the words."""
    container, stream = _open(upload)
    due_s = (container.start_time or 0) / av.time_base
    resampler: Any = None
    kind = None

    def resampled(frame: Any) -> Iterator[bytes]:
        for each in resampler.resample(frame) if resampler else ():
            yield bytes(each.planes[0])[: 2 * each.samples]

    for frame in _frames(container, stream):
        if (found := (frame.format.name, frame.layout.name, frame.sample_rate)) != kind:
            yield from resampled(None)
            kind, resampler = found, av.AudioResampler("s16", "mono", rate)
        if frame.pts is not None and abs(gap_s := frame.time - due_s) > _LEAST_GAP_S:
            due_s += gap_s
            if gap_s < _MOST_GAP_S:
                yield from (bytes(2 * rate // 50) for _ in range(round(50 * gap_s)))
        due_s += frame.samples / frame.sample_rate
        frame.pts = None
        yield from resampled(frame)
    yield from resampled(None)


def _decode(upload: BinaryIO, samples: BinaryIO, asker: socket.socket, rate: int, most_s: float) -> None:
    _limit(resource.RLIMIT_CPU, _CPU_S)
    # Some packets do not say how long they are, so the size counts too.
    length_s = max(_length_s(upload, most_s), min(most_s, os.fstat(upload.fileno()).st_size / 1000))
    _limit(resource.RLIMIT_CPU, round(_CPU_S + length_s / _SLOWEST_PACE))
    written = 0
    for count, data in enumerate(_samples(upload, rate)):
        if (written := written + len(data)) > 2 * rate * most_s:
            raise _Refused("too_long", written / 2 / rate)
        if count % 256 == 0 and select.select([asker], [], [], 0)[0]:
            raise _Refused("unwanted")
        samples.write(data)
    samples.flush()


def _limit(kind: int, most: int) -> None:
    with suppress(ValueError):  # the system's own limit is lower
        resource.setrlimit(kind, (most, resource.getrlimit(kind)[1]))


def _child(rate: int, most_s: float, descriptors: list[int]) -> None:
    asker = socket.socket(fileno=descriptors[2])
    with os.fdopen(descriptors[0], "rb") as upload, os.fdopen(descriptors[1], "wb") as samples:
        os.nice(5)
        _limit(resource.RLIMIT_CORE, 0)
        _limit(resource.RLIMIT_NOFILE, 0)
        _limit(resource.RLIMIT_AS, _MEMORY_BYTES)
        answer: tuple[Any, ...] = ("done",)
        try:
            _decode(upload, samples, asker, rate, most_s)
        except _Refused as refusal:
            answer = refusal.args
        except av.FFmpegError:
            answer = ("unreadable",)
        except OSError as error:
            answer = ("disk", error.strerror)
        asker.sendall(json.dumps(answer).encode())


def main() -> None:
    for module in pkgutil.walk_packages(av.__path__, "av."):  # PyAV imports some on use, which no child can
        if module.name not in ("av.__main__", "av.datasets"):
            import_module(module.name)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(fileno=0) as gateway:
        while (received := socket.recv_fds(gateway, 16, 3))[0]:
            if not os.fork():
                try:
                    gateway.close()
                    _child(int(received[0][:8]), int(received[0][8:]), received[1])
                finally:
                    os._exit(0)
            for descriptor in received[1]:
                os.close(descriptor)


if __name__ == "__main__":
    main()
