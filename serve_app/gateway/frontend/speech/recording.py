"""An upload and its decoded samples. Both are in files with no name, so memory does not grow with them."""

import asyncio
import atexit
import json
import os
import socket
import subprocess
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any
from weakref import WeakValueDictionary

from serve_app.config.live import LiveSettings
from serve_app.core.errors import InvalidRequest, QueueFull, Unavailable
from serve_app.core.request import AUDIO_BYTES_PER_S, SAMPLE_RATE

_DECODERS, _DECODERS_OF_A_KEY = 8, 2
_FAULTS = {
    "no_sound": "The file has no sound track.",
    "damaged": "The file's sound is damaged. Record or export it again.",
    "unreadable": "The file is damaged, or is not a recording that can be read. "
    "Send WAV, MP3, M4A, Ogg, WebM, FLAC or a video.",
}


class _Decoder:
    """Starts `decoder_main.py` on first use, and again if it has ended."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        atexit.register(self._stop)

    async def decode(self, upload: IO[bytes], samples: IO[bytes], most_s: int) -> list[Any]:
        """Its answer. Cancelling this ends the work."""
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                descriptors = [upload.fileno(), samples.fileno(), theirs.fileno()]
                socket.send_fds(self._connected(), [b"%8d%8d" % (SAMPLE_RATE, most_s)], descriptors)
            ours.setblocking(False)
            answer = await asyncio.get_running_loop().sock_recv(ours, 1024)
        if not answer and self._process and self._process.poll() is not None:
            raise Unavailable("The process that decodes recordings has ended. Check that PyAV is installed.")
        return list(json.loads(answer)) if answer else ["unreadable"]

    def _connected(self) -> socket.socket:
        if self._process is None or self._process.poll() is not None:
            self._stop()
            self._socket, theirs = socket.socketpair()
            command = [sys.executable, "-P", str(Path(__file__).with_name("decoder_main.py"))]
            # FFmpeg's errors would quote the file. Ctrl-C must not reach it, since the gateway then drains.
            with theirs:
                self._process = subprocess.Popen(
                    command,
                    stdin=theirs.fileno(),
                    stderr=subprocess.DEVNULL,
                    start_new_session=True,
                    env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # each would use up a child's memory
                )
        return self._socket

    def _stop(self) -> None:
        if self._process:
            self._socket.close()
            self._process.kill()
            self._process.wait()


_DECODER = _Decoder()


class Recordings:
    """What the open recordings take of a gateway, so that no key can shut the others out."""

    def __init__(self, live: Callable[[], LiveSettings]) -> None:
        self.live = live
        self.held_bytes: Counter[str] = Counter()
        self.decoders = asyncio.Semaphore(_DECODERS)
        self.turns: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()

    @contextmanager
    def open(self, key_name: str) -> Iterator["Recording"]:
        # Closing a buffered file waits for a thread's write, which else could reach the next file to open.
        with TemporaryFile() as upload, TemporaryFile() as samples:
            recording = Recording(self, key_name, upload, samples)
            try:
                yield recording
            finally:
                recording.hold(0)
                with suppress(OSError):  # a full disk has been reported
                    upload.close()


class Recording:
    """`write` the upload, `decode` it, and then `read` its samples."""

    def __init__(self, recordings: Recordings, key_name: str, upload: IO[bytes], samples: IO[bytes]) -> None:
        self.size_bytes = 0  # of the upload, and then of the samples
        self._all, self._key_name, self._upload, self._samples = recordings, key_name, upload, samples

    @property
    def duration_s(self) -> float:
        return self.size_bytes / AUDIO_BYTES_PER_S

    def hold(self, size_bytes: int) -> None:
        held, limit = self._all.held_bytes, self._all.live().limits.open_audio_bytes
        others = held[self._key_name] - self.size_bytes
        if others and size_bytes > self.size_bytes and others + size_bytes > limit:
            raise QueueFull(
                f"This key's open requests hold {others} bytes of sound, {size_bytes} more have come, and "
                f"the limit is {limit} (limits.open_audio_bytes). Retry shortly."
            )
        held[self._key_name], self.size_bytes = others + size_bytes, size_bytes
        if not held[self._key_name]:
            del held[self._key_name]

    async def write(self, data: bytes) -> None:
        self.hold(self.size_bytes + len(data))
        try:
            await asyncio.to_thread(self._append, data)
        except OSError as error:
            raise _no_room(error.strerror) from None

    async def decode(self) -> None:
        if not self.size_bytes:
            raise InvalidRequest("The file is empty.", "file")
        most_s = self._all.live().limits.audio_s
        turns = self._all.turns.setdefault(self._key_name, asyncio.Semaphore(_DECODERS_OF_A_KEY))
        async with turns, self._all.decoders:
            match await _DECODER.decode(self._upload, self._samples, most_s):
                case ["too_long", found_s]:
                    raise InvalidRequest(
                        f"The recording lasts at least {found_s:.1f} s, and the limit is {most_s} s. "
                        "Split it, or raise limits.audio_s.",
                        "file",
                    )
                case ["cut_short", missing_s]:
                    raise InvalidRequest(
                        f"The file was cut short: it lacks {missing_s:.1f} s of what its header promises. "
                        "Copy it again, or export what is left as a new file.",
                        "file",
                    )
                case ["disk", cause]:
                    raise _no_room(cause)
                case [fault] if fault != "done":
                    raise InvalidRequest(_FAULTS[fault], "file")
        self._upload.close()
        self.hold(os.fstat(self._samples.fileno()).st_size)
        if not self.size_bytes:
            raise InvalidRequest("The file's sound track is empty.", "file")

    def read(self, start: int, size_bytes: int) -> bytes:
        """It blocks."""
        return os.pread(self._samples.fileno(), size_bytes, start)

    def _append(self, data: bytes) -> None:
        self._upload.write(data)
        self._upload.flush()


def _no_room(cause: str | None) -> Unavailable:
    return Unavailable(f"The gateway could not keep the recording in its temporary folder: {cause}.")
