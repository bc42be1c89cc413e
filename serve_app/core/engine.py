"""The contract between a replica and its engine."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Protocol, cast

from msgspec import Struct

from serve_app.core.background import in_background
from serve_app.core.errors import AdapterRefused
from serve_app.core.events import Events, Result, Vector
from serve_app.core.gpus import Grant
from serve_app.core.request import EmbedRequest, Request, Work

TASKS = ("generate", "embed", "rerank", "transcribe")


@dataclass(frozen=True)
class EngineSpec:
    """What an engine can do and what it needs. Code outside `engines` asks this, and never its name.

    Code is named as "module:name" within `serve_app.engines`, so that reading a spec imports none of it.
    """

    engine_class: str
    _: KW_ONLY
    # Forebay refuses a config or a request that asks for more than these four.
    tasks: tuple[str, ...] = ("generate",)
    constraints: bool = False  # it obeys `Request.grammar`
    images: bool = False
    adapters: bool = False

    libraries: tuple[str, ...] = ()  # to import; pip's extra has the engine's name
    # Without weights, nothing is downloaded, the vocabulary is by default that of `core/simulated.py`,
    # and a replica's GPUs are only counted.
    loads_weights: bool = True
    uses_gpus: bool = False  # by default
    sleeps: bool = False  # it has `sleep` and `wake`; a worker that cannot sleep is stopped instead
    spans_nodes: bool = False  # it has `follow`, and obeys `Grant.span`
    unloads: bool = True  # it can drop its weights when it is already asleep
    cache_tiers: bool = False  # it obeys `host_cache_gib` and `shared_cache`
    preload: tuple[str, ...] = ()  # modules that are slow to import, and safe to fork after
    prepare: str | None = None  # a function like `engines.prepare_process`
    own_process: bool = False  # the model runs in a child process, which gets the higher CPU priority
    usual_slots: int = 16  # what the autoscaler assumes until a replica has started
    takes_vllm_arguments: bool = False  # the `vllm` block applies, and so does the formula of `sizing`
    check_settings: str | None = None  # a function like `engines.check_settings`
    check_memory: str | None = None  # a function like `engines.check_memory`


class Capacity(Struct, frozen=True, array_like=True):
    """What one replica holds at once."""

    slots: int
    kv_tokens: int
    prefill_tokens: int  # prompt tokens that one step can take
    prefix_cache: bool = False
    request_kv_tokens: int = 0  # the most that one request holds, which a sliding window caps; 0 if unknown
    host_tokens: int = 0  # of KV cache in its host's memory, which also has a copy of what the GPU holds
    shared_tokens: int = 0  # of KV cache that all the model's replicas can load, and that outlives them

    @property
    def remembered_tokens(self) -> int:
        """How much of its recent prompts it need not compute again."""
        return max(self.kv_tokens, self.host_tokens)


class EngineStats(Struct, frozen=True, kw_only=True):
    steps: int = 0  # rises with every step, also one that only prefills
    kv_used_tokens: int = 0
    prefix_queried_tokens: int = 0
    prefix_hit_tokens: int = 0
    loaded_tokens: int = 0  # of those that were not hits, the ones found beyond the GPU
    preemptions: int = 0  # its own, for lack of KV cache
    draft_tokens: int = 0
    accepted_draft_tokens: int = 0
    alive: bool = True


class Listener(Protocol):
    """Hears of one piece of work, on the event loop and never from inside `submit`. It must not raise."""

    def take(self, result: Result, /) -> None: ...

    def fail(self, error: Exception, /) -> None:
        """The work is over."""


Cancel = Callable[[], object]
"""Stops the work, whose listener hears no more. It does nothing once the work is over."""


class Engine(ABC):
    """An engine writes `start`, `submit`, `stats` and `close`, and is made from a `ModelSettings`.

    No method may block the event loop: it carries the replica's heartbeat. One request's failure is
    `InvalidRequest` or `GenerationFailed`, and `EngineDied` says that the engine is gone.
    """

    grant: Grant = Grant()
    """What it may take of its GPUs. It is set before `start`, and holds for life."""

    @abstractmethod
    async def start(self) -> Capacity:
        """Load the model and warm it up, or raise `StartFailed`."""

    @abstractmethod
    def submit(self, work: Work, listener: Listener, /) -> Cancel:
        """Start the work. A failure is either raised here or told to the listener.

        A `Request` gets events until one has a `finish`, and an `EmbedRequest` gets one `Vector`.
        """

    @abstractmethod
    def stats(self) -> EngineStats:
        """Cheap enough to call at every step."""

    @abstractmethod
    async def close(self) -> None:
        """Stop every thread and process of the engine."""

    def can_resume(self, work: Work, /) -> bool:
        """Whether it could continue this after `delivered_ids`. If not, no higher priority interrupts it."""
        return True

    async def sleep(self, *, keep_weights: bool) -> None:
        """Give the GPUs' memory back, with the weights kept in host memory or dropped.

        It must hold no work, and takes none until it has woken. A change of adapters waits till then.
        A sleeper may be told again, to drop its weights. After any error it is fit only to be closed.
        """
        raise NotImplementedError

    async def wake(self) -> None:
        """Be as before the sleep, with the same capacity and adapters, and no KV cache but a shared one.

        After any error it is fit only to be closed.
        """
        raise NotImplementedError

    async def fetch(self) -> None:  # noqa: B027
        """In a replica across nodes, before `start` or `follow`: download the weights to this node."""

    async def follow(self) -> None:
        """In place of `start`, on all nodes but the leader's: run this node's part until that dies."""
        raise NotImplementedError

    async def load_adapter(self, digest: str, folder: Path, /) -> None:
        """Before any request names it. Raises `AdapterRefused`. The folder stays until it is unloaded."""
        raise AdapterRefused("this engine runs no adapters.")

    async def unload_adapter(self, digest: str, /) -> None:  # noqa: B027
        """Once no request names it."""

    def generate(self, request: Request, /) -> Events:
        """`submit`, for a caller that waits. A replica never calls it, so to override it changes nothing."""
        return cast(Events, listen(self.submit, request))

    async def embed(self, request: EmbedRequest, /) -> list[float]:
        """The same for a vector."""
        (vector,) = [result async for result in listen(self.submit, request)]
        return cast(Vector, vector).values


class _Inbox(asyncio.Queue[Result | Exception]):
    take = fail = asyncio.Queue.put_nowait


async def listen(submit: Callable[[Work, Listener], Cancel], work: Work) -> AsyncGenerator[Result, None]:
    """Closing the generator cancels the work."""
    inbox = _Inbox()
    cancel = submit(work, cast(Listener, inbox))
    try:
        while not isinstance(result := await inbox.get(), Exception):
            yield result
            if result.finish:
                return
        raise result
    finally:
        cancel()


def relay(results: AsyncGenerator[Result, None], listener: Listener) -> Cancel:
    """Makes a `submit` of a generator, which runs in a task of its own."""

    async def run() -> None:
        try:
            async with aclosing(results):
                async for result in results:
                    listener.take(result)
                    if result.finish:
                        return
        except Exception as error:
            listener.fail(error)

    return in_background(run()).cancel
