"""The KV connector behind `shared_cache`. vLLM makes one in its scheduler, and one for each rank.

vLLM's own folder tier has no bound, and needs a GPU. Here no step waits for the folder, and whatever
is missing, damaged or late is computed.
"""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from functools import partial
from threading import Semaphore
from typing import Any

import torch
from vllm.distributed import get_world_group
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    KVConnectorRole,
    KVConnectorWorkerMetadata,
)

from serve_app.engines.block_folder import BlockFolder, BlockNames
from serve_app.engines.vllm.block_mover import PIECE_BYTES, PIECES, BlockMover, Piece
from serve_app.engines.vllm.tiers import token_bytes

_THREADS, _MOST_LOOKUPS = 4, 1024
_QUICK_S, _LOOKUP_S = 0.002, 1


@dataclass
class _Moves(KVConnectorMetadata):  # type: ignore[misc]
    loads: dict[str, list[Piece]] = field(default_factory=dict)  # by request id
    saves: list[Piece] = field(default_factory=list)


@dataclass
class _Saved(KVConnectorWorkerMetadata):  # type: ignore[misc]
    blocks: int  # since the start

    def aggregate(self, other: "_Saved") -> "_Saved":
        return _Saved(min(self.blocks, other.blocks))


@dataclass
class _Followed:
    request: Any
    names: BlockNames
    lookup: "Future[int] | None" = None
    asked_s: float = 0.0
    held: int = 0  # leading blocks that the folder has, or has been sent
    load_from: int = 0
    loading: bool = False  # until its next step, so that a load that failed is not tried again


class FolderConnector(KVConnectorBase_V1):  # type: ignore[misc]
    requires_kv_delivery = False

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._open_folder = partial(BlockFolder, **self._kv_transfer_config.kv_connector_extra_config)
        if role != KVConnectorRole.SCHEDULER:
            return
        self._block_tokens: int = vllm_config.cache_config.block_size
        self._piece_blocks = max(PIECE_BYTES // (self._block_tokens * token_bytes(vllm_config)), 1)
        self._folder, self._threads = self._open_folder(), ThreadPoolExecutor(_THREADS)
        self._toucher, self._places = ThreadPoolExecutor(1), Semaphore(_MOST_LOOKUPS)
        self._followed: dict[str, _Followed] = {}
        self._moves = _Moves()
        self._sent_blocks = self._saved_blocks = 0

    # In the scheduler

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int | None, bool]:
        """None has vLLM ask again at its next step."""
        followed = self._follow(request)
        if followed.loading or not followed.names:
            return 0, False
        if followed.lookup is None:
            followed.lookup = self._ask(self._threads, self._folder.count, followed.names)
            followed.asked_s = time.monotonic()
            wait([followed.lookup], _QUICK_S)
        if not followed.lookup.done():
            return (None if time.monotonic() < followed.asked_s + _LOOKUP_S else 0), False
        followed.held, followed.load_from = (
            followed.lookup.result(),
            num_computed_tokens // self._block_tokens,
        )
        # The last token must be computed, for its logits.
        blocks = min(followed.held, (request.num_tokens - 1) // self._block_tokens) - followed.load_from
        if blocks <= 0 or request.sampling_params.skip_reading_prefix_cache:
            return 0, False
        return blocks * self._block_tokens, True

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        followed = self._follow(request)
        followed.lookup = None
        if num_external_tokens:
            followed.loading, start = True, followed.load_from
            span = slice(start, start - num_external_tokens // -self._block_tokens)
            wanted = zip(followed.names[span], blocks.get_block_ids()[0][span], strict=True)
            self._moves.loads[request.request_id] = self._pieces(list(wanted))

    def build_connector_meta(self, scheduler_output: Any) -> _Moves:
        """A block is saved once it is full. If the folder is behind, a later step of its request saves it."""
        room = PIECES * self._piece_blocks - self._sent_blocks + self._saved_blocks
        saves: list[tuple[str, int]] = []
        for request_id, tokens in scheduler_output.num_scheduled_tokens.items():
            followed = self._followed[request_id]
            request, computed = followed.request, followed.request.num_computed_tokens
            if followed.loading:
                followed.loading, followed.held = False, min(followed.held, computed // self._block_tokens)
            # Beyond `num_tokens` are drafts, and tokens that an earlier step has yet to give.
            full = min(computed + tokens, request.num_tokens) // self._block_tokens
            if (end := min(full, followed.held + room - len(saves))) > followed.held:
                followed.names.follow(request.all_token_ids)
                span, followed.held = slice(followed.held, end), end
                block_ids = self._kv_cache_manager.get_block_ids(request_id)[0]
                saves += zip(followed.names[span], block_ids[span], strict=True)
        moves, self._moves = self._moves, _Moves()
        moves.saves = self._pieces(saves)
        self._sent_blocks += sum(map(len, moves.saves))
        return moves

    def update_connector_output(self, connector_output: Any) -> None:
        if saved := connector_output.kv_connector_worker_meta:
            self._saved_blocks = saved.blocks

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, None]:
        if (followed := self._followed.pop(request.request_id, None)) and followed.held:
            self._ask(self._toucher, self._touch, followed.names[: followed.held])
        return False, None

    def _touch(self, names: list[str]) -> int:
        for rank in range(self._vllm_config.parallel_config.world_size):
            self._open_folder(rank=rank).touch(names)
        return len(names)

    def _follow(self, request: Any) -> _Followed:
        if (followed := self._followed.get(request.request_id)) is None:
            # vLLM's own hashes hold an adapter's path, which differs between replicas.
            owner = request.cache_salt, request.lora_request and request.lora_request.lora_name
            images = [(each.mm_position.offset, each.identifier) for each in request.mm_features or ()]
            followed = _Followed(request, BlockNames(self._block_tokens, owner, images))
            self._followed[request.request_id] = followed
        followed.names.follow(request.all_token_ids)
        return followed

    def _ask(self, threads: ThreadPoolExecutor, job: Callable[[list[str]], int], names: list[str]) -> Any:
        if self._places.acquire(blocking=False):
            answer = threads.submit(job, names[:])
            answer.add_done_callback(lambda _: self._places.release())
        else:  # the folder hangs
            (answer := Future[int]()).set_result(0)
        return answer

    def _pieces(self, blocks: list[tuple[str, int]]) -> list[Piece]:
        size = self._piece_blocks
        return [dict(blocks[start : start + size]) for start in range(0, len(blocks), size)]

    # On each rank

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        # A kernel may split vLLM's blocks into smaller ones.
        shape = self._kv_cache_config.num_blocks, -1
        layers = [kv_caches[name].view(torch.uint8).unflatten(0, shape) for name in sorted(kv_caches)]
        layout = repr([(name, each.dtype, each.shape[1:]) for name, each in sorted(kv_caches.items())])
        self._mover = BlockMover(layers, self._open_folder(rank=get_world_group().rank, layout=layout))

    def start_load_kv(self, forward_context: Any, **arguments: Any) -> None:
        for request_id, pieces in self._get_connector_metadata().loads.items():
            self._mover.load(request_id, pieces)

    def wait_for_save(self) -> None:
        for piece in self._get_connector_metadata().saves:
            self._mover.save(piece)

    def get_finished(self, finished_req_ids: set[str]) -> tuple[None, set[str]]:
        return None, self._mover.advance_loads(finished_req_ids)

    def get_block_ids_with_load_errors(self) -> set[int]:
        failed, self._mover.failed_ids = self._mover.failed_ids, set()
        return failed

    def build_connector_worker_meta(self) -> _Saved:
        return _Saved(self._mover.count_saved())

    def wait_for_layer_load(self, layer_name: str) -> None:
        """Blocks move whole, between steps."""

    def save_kv_layer(self, layer_name: str, kv_layer: Any, attn_metadata: Any, **arguments: Any) -> None:
        """Blocks move whole, between steps."""
