"""How the engines that have weights sleep. A wake must prove itself, because a bad one answers wrongly."""

import asyncio
import math
from abc import abstractmethod
from pathlib import Path
from typing import Literal

from serve_app.config.model import ModelSettings
from serve_app.core.adapters import Adapter
from serve_app.core.engine import Engine
from serve_app.core.errors import EngineDied
from serve_app.core.request import EmbedRequest, Request, Sampling
from serve_app.engines.checks import ASLEEP, BUSY
from serve_app.engines.gpus import changing_memory

# Every vocabulary has these ids. With the reply they fill no block, so no prefix cache can answer for them.
_PROMPT_IDS = [10 + 11 * index for index in range(8)]
_TOLERANCE = 0.01  # a GPU's kernels may sum in another order


class SleepingEngine(Engine):
    def __init__(self, model: ModelSettings) -> None:
        self._model = model
        self._adapter_folders: dict[str, Path] = {}  # of those that are loaded, by digest
        self._asleep = self._kept_weights = False
        self._expected: list[float] = []
        self._weights_in_use = asyncio.Lock()  # by a change of adapters, or by a sleep until its wake

    async def load_adapter(self, digest: str, folder: Path, /) -> None:
        async with self._weights_in_use:
            await self._load_adapter(digest, folder)
            self._adapter_folders[digest] = folder

    async def unload_adapter(self, digest: str, /) -> None:
        async with self._weights_in_use:
            del self._adapter_folders[digest]
            await self._unload_adapter(digest)

    async def sleep(self, *, keep_weights: bool) -> None:
        if not self._asleep:
            await asyncio.sleep(0)  # work that was just cancelled lets go
            if self._holds_work:
                raise EngineDied(BUSY)
            await self._weights_in_use.acquire()
            self._expected, self._asleep = await self._probe(), True
        elif keep_weights or not self._kept_weights:
            return
        async with changing_memory(self.grant.gpus):
            await self._release(keep_weights)
        self._kept_weights = keep_weights

    async def wake(self) -> None:
        if not self._asleep:
            return
        async with changing_memory(self.grant.gpus):
            await self._restore()
        self._asleep = self._kept_weights = False
        found = await self._probe()
        if not math.dist(found, self._expected) <= _TOLERANCE * math.hypot(1, *self._expected):  # or NaN
            await self.close()
            raise EngineDied(f"After waking, '{self._model.name}' did not answer as it did before it slept.")
        self._weights_in_use.release()

    def _require_awake(self) -> None:
        if self._asleep:
            raise EngineDied(ASLEEP)

    @property
    @abstractmethod
    def _holds_work(self) -> bool: ...

    @abstractmethod
    async def _load_adapter(self, digest: str, folder: Path) -> None: ...

    @abstractmethod
    async def _unload_adapter(self, digest: str) -> None: ...

    @abstractmethod
    async def _release(self, keep_weights: bool) -> None:
        """If `_kept_weights`, it is asleep already and must now drop them."""

    @abstractmethod
    async def _restore(self) -> None: ...

    async def _probe(self) -> list[float]:
        """What the model makes of a fixed text, by itself and with one of its adapters."""
        if not self._model.generates:
            method: Literal["score", "pooled"] = "score" if self._model.task == "rerank" else "pooled"
            return await self.embed(EmbedRequest(model="", id="probe", prompt_ids=_PROMPT_IDS, method=method))
        # The reply is forced, since a tie could turn a greedy one.
        sampling = Sampling(temperature=0, allowed_token_ids=(_PROMPT_IDS[0],), ignore_eos=True, logprobs=0)
        found = []
        for adapter in [None, *(Adapter("", digest, "") for digest in self._adapter_folders)][:2]:
            request = Request(
                model="", id="probe", prompt_ids=_PROMPT_IDS, max_tokens=2, sampling=sampling, adapter=adapter
            )
            found += [each.logprob async for event in self.generate(request) for each in event.logprobs or ()]
        return found
