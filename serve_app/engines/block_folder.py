"""Blocks of KV cache in a folder that replicas share. All of it blocks, so it belongs in a thread."""

import fcntl
import os
import shutil
import zlib
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from secrets import token_hex

from serve_app.core.errors import StartFailed

CHECKSUM_BYTES = 4
_AFTER_SWEEP = 0.9  # of the limit, so that sweeps are rare
_OF_DISK = 0.8  # of the space that other files leave


class BlockNames(list[str]):
    """The names of one request's whole blocks. Each depends on the owner and on all that comes before."""

    def __init__(self, block_tokens: int, owner: object, images: Iterable[tuple[int, str]] = ()) -> None:
        """`images` has each one's first token and its digest."""
        self._block_tokens, self._first, self._images = block_tokens, repr(owner), list(images)

    def follow(self, token_ids: Sequence[int]) -> None:
        """Name the blocks that have filled since the last call."""
        size = self._block_tokens
        for start in range(len(self) * size, len(token_ids) - size + 1, size):
            images = [image for image in self._images if start <= image[0] < start + size]
            before = repr((self[-1] if self else self._first, images)).encode()
            self.append(sha256(before + array("i", token_ids[start : start + size])).hexdigest())


class BlockFolder:
    """A file for each block and rank. Those unused for longest make room, whichever replica wrote them."""

    def __init__(self, folder: str, limit_bytes: int, rank: int = 0, layout: str = "") -> None:
        """A block that was written with another `layout` reads as damaged."""
        self._root = Path(folder, "forebay-kv")  # a sweep must never meet a user's files
        self._limit_bytes, self._rank, self._layout = limit_bytes, rank, layout

    def check(self) -> None:
        try:
            self._reserve(0)
        except OSError as error:
            raise StartFailed(
                f"Cannot use '{self._root.parent}' as 'shared_cache': {error.strerror}. It must be a folder "
                "that exists, and that every replica can write and lock files in."
            ) from None

    def count(self, names: Sequence[str]) -> int:
        """How many leading blocks it probably has. It looks at few, since a prefix outlives its tail."""
        if not names or self._lacks(names[0]):
            return 0
        return bisect_left(names, True, 1, key=self._lacks)

    def touch(self, names: Sequence[str]) -> None:
        for name in reversed(names):
            with suppress(OSError):
                os.utime(self._path(name))

    def read(self, name: str) -> memoryview | None:
        """None if it is gone or damaged, as after a crash of the machine that wrote it."""
        with suppress(OSError):
            content = memoryview(self._path(name).read_bytes())
            if content[:CHECKSUM_BYTES] == self._checksum(name, block := content[CHECKSUM_BYTES:]):
                return block
            self._path(name).unlink()
        return None

    def write(self, blocks: Mapping[str, memoryview | bytes]) -> None:
        """Raises `OSError`."""
        new = {name: block for name, block in blocks.items() if self._lacks(name)}
        if not new or not self._reserve(sum(CHECKSUM_BYTES + len(block) for block in new.values())):
            return
        for name, block in new.items():
            (path := self._path(name)).parent.mkdir(exist_ok=True)
            with (partial := path.with_suffix(f".{token_hex(8)}")).open("wb") as file:
                file.writelines((self._checksum(name, block), block))
            partial.replace(path)

    def _path(self, name: str) -> Path:
        return self._root / name[:2] / f"{name}-{self._rank}"

    def _lacks(self, name: str) -> bool:
        return not os.access(self._path(name), os.R_OK)

    def _checksum(self, name: str, block: memoryview | bytes) -> bytes:
        return zlib.crc32(block, zlib.crc32(f"{name} {self._layout}".encode())).to_bytes(CHECKSUM_BYTES)

    def _reserve(self, size_bytes: int) -> bool:
        """All writers keep one count, which each sweep corrects."""
        self._root.mkdir(0o700, exist_ok=True)  # a prompt can be recovered from its blocks
        with os.fdopen(os.open(self._root / "used", os.O_RDWR | os.O_CREAT), "r+b") as count:
            fcntl.flock(count, fcntl.LOCK_EX)
            used = int.from_bytes(known) if (known := count.read()) else self._sweep(self._limit_bytes)
            limit = min(self._limit_bytes, _OF_DISK * (used + shutil.disk_usage(self._root).free))
            if size_bytes > limit:
                return False
            if used + size_bytes > limit:
                used = self._sweep(_AFTER_SWEEP * limit - size_bytes)
            count.seek(0)
            count.write((used + size_bytes).to_bytes(8))
        return True

    def _sweep(self, most_bytes: float) -> int:
        files = []
        for path in self._root.glob("??/*"):
            with suppress(FileNotFoundError):
                found = path.stat()
                files.append((found.st_mtime_ns, found.st_size, path))
        used = sum(size_bytes for _, size_bytes, _ in files)
        for _, size_bytes, path in sorted(files):
            if used <= most_bytes:
                break
            path.unlink(missing_ok=True)
            used -= size_bytes
        return used
