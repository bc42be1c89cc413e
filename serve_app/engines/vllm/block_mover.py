"""Copies blocks between one rank's KV cache and the shared folder. Runs in vLLM's own processes."""

import logging
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from serve_app.engines.block_folder import BlockFolder

logger = logging.getLogger("forebay")

Piece = dict[str, int]
"""Blocks that move together: vLLM's ids for them, by name."""
PIECE_BYTES, PIECES = 32 * 2**20, 16
"""About so many are in host memory on their way in, and as many on their way out."""
_THREADS = 4
_LOAD_S = 20  # well below the default `stall_timeout_s`, since a load is no step
_WARN_EVERY_S = 60


@dataclass
class _Load:
    pieces: deque[Piece]  # not yet in the KV cache
    deadline_s: float
    reads: "deque[Future[Any]]" = field(default_factory=deque)  # of the first of those


class BlockMover:
    """Only the model's own thread touches the KV cache, so each copy is in order with the steps."""

    def __init__(self, layers: list[Any], folder: BlockFolder) -> None:
        self._layers, self._folder = layers, folder
        self._device, self._sizes = layers[0].device, [layer[0].numel() for layer in layers]
        self._readers, self._writers = ThreadPoolExecutor(_THREADS), ThreadPoolExecutor(_THREADS)
        self._loads: dict[str, _Load] = {}
        self.failed_ids: set[int] = set()
        self._writes: deque[tuple[Future[None], int]] = deque()
        self._saved_blocks, self._quiet_until_s = 0, 0.0

    def load(self, request_id: str, pieces: list[Piece]) -> None:
        self._loads[request_id] = _Load(deque(pieces), time.monotonic() + _LOAD_S)

    def save(self, piece: Piece) -> None:
        index, copied = self._index(piece), None
        parts = [layer[index].flatten(1).to("cpu", non_blocking=True) for layer in self._layers]
        if self._device.type != "cpu":
            (copied := torch.Event(self._device)).record()
        self._writes.append((self._writers.submit(self._write, list(piece), parts, copied), len(piece)))

    def count_saved(self) -> int:
        while self._writes and self._writes[0][0].done():
            write, blocks = self._writes.popleft()
            self._saved_blocks += blocks
            if (error := write.exception()) and time.monotonic() > self._quiet_until_s:
                self._quiet_until_s = time.monotonic() + _WARN_EVERY_S
                logger.warning("Cannot write to 'shared_cache', so some prompts are not kept: %s", error)
        return self._saved_blocks

    def advance_loads(self, aborted: set[str]) -> set[str]:
        """Gives the requests whose loads are over."""
        over, places = set(), PIECES
        for request_id, load in list(self._loads.items()):
            going = request_id not in aborted and time.monotonic() < load.deadline_s
            while going and load.reads and load.reads[0].done():
                going = self._place(load.pieces.popleft(), load.reads.popleft().result())
            if going and load.pieces:
                while len(load.reads) < min(max(places, 1), len(load.pieces)):
                    load.reads.append(self._readers.submit(self._read, load.pieces[len(load.reads)]))
                places -= len(load.reads)
                continue
            for read in load.reads:
                read.cancel()
            if request_id not in aborted:
                self.failed_ids.update(*(piece.values() for piece in load.pieces))
            over.add(request_id)
            del self._loads[request_id]
        return over

    def _index(self, piece: Piece) -> Any:
        return torch.tensor(list(piece.values())).to(self._device, non_blocking=True)

    def _write(self, names: list[str], parts: list[Any], copied: Any) -> None:
        if copied:
            copied.synchronize()
        rows = np.concatenate([part.numpy() for part in parts], axis=1)
        self._folder.write({name: row.data for name, row in zip(names, rows, strict=True)})

    def _read(self, piece: Piece) -> Any:
        """A row for each block, up to the first that is missing."""
        rows = np.empty((len(piece), sum(self._sizes)), np.uint8)
        for number, name in enumerate(piece):
            if (block := self._folder.read(name)) is None:
                return rows[:number]
            rows[number] = np.frombuffer(block, np.uint8)
        return rows

    def _place(self, piece: Piece, rows: Any) -> bool:
        index = self._index(piece)[: len(rows)]
        parts = torch.from_numpy(rows).to(self._device).split(self._sizes, dim=1)
        for layer, part in zip(self._layers, parts, strict=True):
            layer[index] = part.unflatten(1, layer.shape[1:])
        self.failed_ids.update(list(piece.values())[len(rows) :])
        return len(rows) == len(piece)
