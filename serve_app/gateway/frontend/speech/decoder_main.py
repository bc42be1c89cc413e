"""The process that runs FFmpeg, which an upload can crash or keep busy for ever. It imports none of Forebay.

For each recording it is sent three descriptors: the upload, a file for the samples, and a socket for the
answer. It forks a child that can open nothing else, and whose memory and CPU time are limited.
"""

import errno
import json
import math
import os
import pkgutil
import re
import resource
import select
import signal
import socket
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from typing import Any, BinaryIO

import av
import numpy as np

# Left out are the formats that name other files or URLs, such as playlists.
_FORMATS = "aac,ac3,aiff,amr,asf,au,avi,caf,eac3,flac,flv,matroska,mov,mp3,mpeg,mpegts,ogg,w64,wav"
_MEMORY_BYTES = 2 * 2**30
_CPU_S, _SLOWEST_PACE = 20, 20  # it gets so many seconds, and one more for each so many of sound
_LEAST_GAP_S, _MOST_GAP_S = 0.2, 3600  # a shorter one is jitter, and a longer one a clock that was reset
_TAGS = (b"ID3", b"TAG", b"APETAGEX", b"LYRICSBEGIN")  # between or after MP3 frames, one looks like damage
_MISSING_S, _MISSING_SHARE = 1, 0.005  # of its sound, that a file may lack
_MP3_FRAME_BYTES = 2881  # at most
_UNKNOWN_BYTES = 10**9  # a recorder that cannot go back to the header writes a larger size there
_OPPOSED = -0.5  # the correlation below which a channel is taken to be wired the wrong way round


class _Refused(Exception):
    """Its arguments are the answer."""


def _drop_ape_tag(upload: BinaryIO) -> None:
    """FFmpeg would take its picture for damaged sound. An ID3v1 tag may follow it."""
    size = os.fstat(upload.fileno()).st_size
    for end in (size, size - 128):
        if (footer := os.pread(upload.fileno(), 16, max(end - 32, 0))).startswith(b"APETAGEX"):
            os.ftruncate(upload.fileno(), end - int.from_bytes(footer[12:], "little"))


def _open(upload: BinaryIO) -> tuple[Any, Any]:
    upload.seek(0)
    options = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
    container = av.open(upload, "r", container_options=options, metadata_errors="ignore")
    if (stream := container.streams.best("audio")) is None:
        raise _Refused("no_sound")
    return container, stream


def _packets(container: Any, *streams: Any) -> Iterator[Any]:
    try:
        yield from container.demux(*streams)
    except av.InvalidDataError:
        if container.format.name != "aac":  # which may end with a part of a frame's header
            raise


def _survey(upload: BinaryIO, asker: socket.socket, most_s: float) -> tuple[float, float]:
    """The seconds of sound, and those that the bytes after the last packet would hold.

    They are told from the packets, which is quick. A header may have no length, or a wrong one.
    """
    container, stream = _open(upload)
    length_s, end_s, read_bytes = 0.0, 0.0, 1
    for packet in _packets(container):  # a header's length is that of the longest track
        _require_wanted(asker)
        if not packet.size:
            continue
        ticks, tick_s = packet.duration or 0, float(packet.time_base)
        end_s = max(end_s, ((packet.pts or packet.dts or 0) + ticks) * tick_s)
        read_bytes = max(read_bytes, (packet.pos or 0) + packet.size)
        length_s += ticks * tick_s * (packet.stream_index == stream.index)
        if length_s > most_s + 1:
            raise _Refused("too_long", max(length_s, (container.duration or 0) / av.time_base))
    if (missing_s := _missing_s(upload, container, stream, end_s)) > _MISSING_S + _MISSING_SHARE * end_s:
        raise _Refused("cut_short", missing_s)
    kind, size = container.format.name.partition(",")[0], os.fstat(upload.fileno()).st_size
    if kind == "flac" and container.duration and end_s - length_s > _MISSING_S:  # its frames are numbered
        raise _Refused("damaged")
    unread_s = length_s * (size / read_bytes - 1)
    # FFmpeg stops at the first MP4 fragment that it cannot read. Only another kind of box may be left.
    ends_with_box = re.fullmatch(rb"(?!moof)[a-z]{4}", os.pread(upload.fileno(), 4, read_bytes + 4))
    if kind == "mov" and not stream.frames and unread_s > _MISSING_S and not ends_with_box:
        raise _Refused("damaged")
    # The other formats may end with an index.
    ends_with_packet = kind in ("aac", "flv", "mpegts") or (kind == "matroska" and not container.duration)
    return length_s, unread_s * ends_with_packet


def _missing_s(upload: BinaryIO, container: Any, stream: Any, end_s: float) -> float:
    """What the header promises and the file lacks. For other formats, FFmpeg only guesses a length."""
    stated_s, size = (container.duration or 0) / av.time_base, os.fstat(upload.fileno()).st_size
    match container.format.name.partition(",")[0]:
        case "flv" | "matroska" if stream.duration:  # only a guess gives its track a length
            pass
        case "au" | "flac" | "flv" | "matroska" | "mov":
            return float(stated_s - end_s)
        case "avi" | "caf" if stream.frames < _UNKNOWN_BYTES:  # FFmpeg fits their duration to the file
            return float(stream.frames * stream.time_base - end_s)
        case "mp3" if stream.bit_rate:  # a guess is made from the size, so it lacks nothing
            return float(stated_s - 8 * size / stream.bit_rate)
        case "wav" | "aiff" if stream.bit_rate:
            header = os.pread(upload.fileno(), 8, 0)
            stated_size = int.from_bytes(header[4:], "little" if header.startswith(b"R") else "big")
            if stated_size < _UNKNOWN_BYTES:
                return float(8 * (stated_size - size) / stream.bit_rate)
    return 0


def _stated_frames(upload: BinaryIO, start: int) -> float:
    """The count in the frame before an MP3's sound. FFmpeg's own length may be a guess."""
    before = os.pread(upload.fileno(), min(start, _MP3_FRAME_BYTES), max(start - _MP3_FRAME_BYTES, 0))
    found = re.search(rb"(?s)(?:(?:Xing|Info)\0\0\0.|VBRI.{10})(.{4})", before)
    return int.from_bytes(found[1]) if found else math.inf


def _frames(upload: BinaryIO, container: Any, stream: Any) -> Iterator[Any]:
    """Where frames have no times, a hole of any size comes as one packet. So damage is told by size too."""
    sound_s, sound_bytes, lost_s, lost_bytes, tag_s = 0.0, 0, 0.0, 0, -math.inf
    stated_frames = math.inf
    for number, packet in enumerate(_packets(container, stream)):
        if not number and container.format.name == "mp3":
            stated_frames = _stated_frames(upload, packet.pos or 0)
        if bytes(packet).startswith(_TAGS):
            tag_s = sound_s
        try:
            frames = packet.decode()
        except av.FFmpegError:
            # A tag with a picture can come as several packets, with next to no sound between them.
            if sound_s - tag_s < _LEAST_GAP_S:
                tag_s = sound_s
            elif abs(number - stated_frames) > 1:  # or else it is padding; some encoders count the header
                lost_s += (packet.duration or 0) * stream.time_base
                lost_bytes += packet.size
            continue
        sound_s += sum(frame.samples / frame.sample_rate for frame in frames)
        sound_bytes += packet.size
        yield from frames
    if max(lost_s, sound_s * lost_bytes / max(sound_bytes, 1)) > _MISSING_S:
        raise _Refused("damaged")


def _samples(upload: BinaryIO, rate: int) -> Iterator[bytes]:
    """Gaps become silence, so that times are those at which a player plays the words."""
    container, stream = _open(upload)
    due_s = (container.start_time or 0) / av.time_base
    resampler: Any = None
    kind, lost_s = None, 0.0
    has_times = container.format.name != "mp3"  # or a gap is only packets that `_frames` has judged

    def resampled(frame: Any) -> Iterator[bytes]:
        return map(_mono, resampler.resample(frame) if resampler else ())

    for frame in _frames(upload, container, stream):
        # FFmpeg makes up the times of an AAC file, and all at the rate of its first frame.
        is_timed = frame.pts is not None and container.format.name != "aac"
        gap_s = 0 if not is_timed or abs(frame.time - due_s) <= _LEAST_GAP_S else frame.time - due_s
        # A recorder may leave out a silence, but FFmpeg has no complaint about that.
        is_lost = has_times and kind and gap_s > 0 and av.logging.get_last_error()[0]
        if is_lost and (lost_s := lost_s + gap_s) > _MISSING_S:
            raise _Refused("damaged")
        if (found := (frame.format.name, frame.layout.name, frame.sample_rate)) != kind or gap_s:
            yield from resampled(None)
            kind, resampler = found, av.AudioResampler("s16", rate=rate, frame_size=rate)
        if 0 < gap_s < _MOST_GAP_S:
            yield from (bytes(2 * round(rate * min(gap_s - at, 1))) for at in range(math.ceil(gap_s)))
        due_s += gap_s + frame.samples / frame.sample_rate
        frame.pts = None
        yield from resampled(frame)
    yield from resampled(None)


def _mono(frame: Any) -> bytes:
    """FFmpeg's own mix leaves some channels out, and makes silence of two that are in opposite phase."""
    count = frame.layout.nb_channels
    values = np.frombuffer(frame.planes[0], np.int16, frame.samples * count)
    mix, *others = values.reshape(-1, count).T.astype(float)
    for other in others:
        mix += -other if mix @ other < _OPPOSED * math.sqrt((mix @ mix) * (other @ other)) else other
    return bytes((mix / count).clip(max=2**15 - 1).astype(np.int16))


def _decode(upload: BinaryIO, samples: BinaryIO, asker: socket.socket, rate: int, most_s: float) -> None:
    _limit(resource.RLIMIT_CPU, _CPU_S)
    _drop_ape_tag(upload)
    with av.logging.Capture() as complaints:
        length_s, unread_s = _survey(upload, asker, most_s)
    # Lost pages at either end leave no gap in the times.
    if any(source == "ogg" and "CRC" in text for _, source, text in complaints):
        raise _Refused("damaged")
    # Some packets do not say how long they are, so the size counts too.
    length_s = max(length_s, min(most_s, os.fstat(upload.fileno()).st_size / 1000))
    _limit(resource.RLIMIT_CPU, round(_CPU_S + length_s / _SLOWEST_PACE))
    written = 0
    for data in _samples(upload, rate):
        if (written := written + len(data)) > 2 * rate * most_s:
            raise _Refused("too_long", written / 2 / rate)
        _require_wanted(asker)
        samples.write(data)
    if unread_s > _MISSING_S and av.logging.get_last_error()[0]:  # with no complaint, they are a tag
        raise _Refused("damaged")
    samples.flush()


def _require_wanted(asker: socket.socket) -> None:
    if select.select([asker], [], [], 0)[0]:
        raise _Refused("unwanted")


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
            # A damaged file can ask for a place before its own start.
            answer = ("unreadable",) if error.errno == errno.EINVAL else ("disk", error.strerror)
        asker.sendall(json.dumps(answer).encode())


def main() -> None:
    for module in pkgutil.walk_packages(av.__path__, "av."):  # PyAV imports some on use, which no child can
        if module.name not in ("av.__main__", "av.datasets"):
            import_module(module.name)
    av.logging.set_level(av.logging.ERROR)  # or PyAV does not count them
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
