"""What every API format calls."""

import asyncio
import dataclasses
import math
import secrets
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import islice
from time import monotonic
from typing import Literal, Self, TypeVar

from msgspec.structs import replace

from serve_app.config.live import LiveSettings
from serve_app.config.model import ModelSettings
from serve_app.config.settings import Settings
from serve_app.core.backend import Backend, Ticket
from serve_app.core.errors import InvalidRequest, ModelNotFound, NotANumber
from serve_app.core.events import Vector
from serve_app.core.prompt import Chat
from serve_app.core.request import EmbedRequest
from serve_app.gateway.accounts.counts import Counts
from serve_app.gateway.accounts.ledger import Ledger
from serve_app.gateway.accounts.tab import current_tab, on_tab
from serve_app.gateway.frontend.adapters import Adapters
from serve_app.gateway.frontend.checks import check_salt, check_text_count, checked_task
from serve_app.gateway.frontend.embedding import EmbedOptions, check_pooling, encode_input, finished
from serve_app.gateway.frontend.generation import Generation
from serve_app.gateway.frontend.images.limits import ImageLimits
from serve_app.gateway.frontend.images.pictures import P, with_pictures
from serve_app.gateway.frontend.keys import Keyring, cache_salt, check_access
from serve_app.gateway.frontend.merging import together
from serve_app.gateway.frontend.names import Named, Names
from serve_app.gateway.frontend.plan import plan_reply
from serve_app.gateway.frontend.prompts import encode_prompts, off_loop_if_large
from serve_app.gateway.frontend.reranking import ScoreOptions
from serve_app.gateway.frontend.served_model import ServedModel, load_served_model
from serve_app.gateway.frontend.speech.recording import Recording, Recordings
from serve_app.gateway.frontend.speech.transcription import SpeechTask, Transcription
from serve_app.gateway.frontend.task import CheckedTask, Embeddings, Scores, Task
from serve_app.gateway.frontend.token_cache import TokenCache
from serve_app.gateway.frontend.usage import Series
from serve_app.metrics.recorder import Recorder
from serve_app.models.versions import Versions, check_files

T = TypeVar("T")

_PART_TEXTS = 2048  # to embed or score at once
_KINDS = {"generate": "text generation", "embed": "embeddings", "rerank": "reranking"}
_KINDS["transcribe"] = "speech to text"


class Service:
    """Turns text into checked requests for the backend, and its events back into text."""

    def __init__(
        self,
        settings: Settings,
        live: Callable[[], LiveSettings],
        backend: Backend,
        recorder: Recorder,
        models: Sequence[ServedModel],
        versions: Versions,
    ) -> None:
        self.settings = settings
        self.live = live
        self.backend = backend
        self.recorder = recorder
        self._models = {model.settings.name: model for model in models}
        self.keys = Keyring(live)
        self.ledger = Ledger(live, self.keys.stored)
        self.names = Names(settings.models, live)
        self.adapters = Adapters(self.names, live, recorder, self._models, versions)
        self._series = lru_cache(maxsize=1024)(partial(Series, recorder))
        self._image_limits = ImageLimits(live)
        self.recordings = Recordings(live)
        self.token_cache = TokenCache(lambda: live().limits.token_cache_bytes)

    @classmethod
    async def create(
        cls,
        settings: Settings,
        live: Callable[[], LiveSettings],
        backend: Backend,
        recorder: Recorder,
        versions: Versions | None = None,
    ) -> Self:
        """Load every model's tokenizer, or raise `StartFailed`. Gateways share `versions`."""
        models = [await asyncio.to_thread(load_served_model, model) for model in settings.models]
        service = cls(settings, live, backend, recorder, models, {} if versions is None else versions)
        service.adapters.follow_settings()
        return service

    async def set_models(self, models: Sequence[ModelSettings]) -> None:
        """Serve these from now on, or raise `StartFailed` and change nothing. Open requests go on."""

        def load(model: ModelSettings) -> ServedModel:
            check_files(model, weights=False)
            return load_served_model(model)

        served = {}
        for model in models:
            known = self._models.get(model.name)
            same = known is not None and (known.settings is model or known.settings == model)
            served[model.name] = known if known and same else await asyncio.to_thread(load, model)
        self.settings, self._models = self.settings.model_copy(update={"models": list(models)}), served
        self.backend.set_models(models)
        self.names.set_models(models)
        self.adapters.set_models(served)

    def model(self, name: str | None, task: str = "generate") -> ModelSettings:
        """For an adapter's name, its base model."""
        return self.named(name, task).model

    def named(self, name: str | None, task: str = "generate") -> Named:
        """The model or adapter of that name, or with None the first model that does the task."""
        able = (model for model in self.settings.models if model.task == task)
        if name is None:
            if (first := next(able, None)) is None:
                wanted = "a Whisper model" if task == "transcribe" else f"one with 'task: {task}'"
                raise ModelNotFound(f"No model here serves {_KINDS[task]}. Add {wanted}.")
            return Named(first)
        named = self.names.require(name)
        if (model := named.model).task != task:
            is_open = self.live().is_open_to_all
            listed = ", ".join(each.name for each in able if is_open(each.names))
            advice = f"Use one of: {listed}." if listed else "/v1/models lists each model's task."
            fault = f"That model does not serve {_KINDS[task]}."
            if is_open(named.access_names):
                fault = f"The model '{named.name}' serves {_KINDS[model.task]}, not {_KINDS[task]}."
            raise InvalidRequest(f"{fault} {advice}", "model")
        return named

    def served(self, name: str | None, key_name: str, task: str | None = "generate") -> ServedModel:
        """A model that this key may use. With no task, any model will do, and the first is the default."""
        if name is not None:  # first, as the errors below would show whether the name exists
            check_access(self.live(), key_name, self.names.find(name))
        named = self.named(name, task) if task else self.names.require(name or self.settings.models[0].name)
        check_access(self.live(), key_name, named)
        if task and (tab := current_tab.get()):
            tab.model, tab.base_model, tab.kind = named.name, named.model.name, task
        return self._models[named.model.name]

    def context_tokens(self, name: str) -> int:
        return self._models[self.names.require(name).model.name].context_tokens

    async def prepare(self, task: Task) -> Generation:
        """Template, tokenize and check everything, so that a bad request fails before its reply begins."""
        arrived, limits = monotonic(), self.live().limits
        model = self.served(task.model, task.key_name)
        adapter, series = None, self._series(model.settings.name, task.key_name)
        if model.settings.lora and (name := self.named(task.model).adapter):
            adapter = await self.adapters.current(name)
            series = Series(self.recorder, model.settings.name, task.key_name, name)
        salt = cache_salt(self.live(), task.key_name, task.cache_salt, adapter)
        checked = await self.checked(task, model, salt)
        encode = partial(encode_prompts, checked, model, limits, self.token_cache, salt)
        prompts = await off_loop_if_large(encode, checked.prompts)
        return Generation(
            task=checked,
            served=model,
            prompts=prompts,
            plan=await plan_reply(checked, model, prompts[0].text or "", limits, salt),
            backend=self.backend,
            image_limits=self._image_limits,
            series=series,
            arrived=arrived,
            cache_salt=salt,
            adapter=adapter,
        )

    async def checked(self, task: Task, model: ServedModel, salt: str | None) -> CheckedTask:
        return await checked_task(
            task,
            model,
            self.live().limits,
            lambda prompt: self.illustrated(prompt, model, task.key_name, salt),
        )

    async def illustrated(self, prompt: P, model: ServedModel, key_name: str, salt: str | None) -> P | Chat:
        live = self.live()
        turns = partial(self._image_limits.turns, key_name)
        if isinstance(prompt, Chat) and (unread := model.family.unread(prompt)):
            prompt = dataclasses.replace(prompt, ignored=[*prompt.ignored, *unread])
        return await with_pictures(prompt, model.settings.name, model.vision, live, salt, turns)

    async def embed(
        self,
        inputs: Sequence[str | list[int] | Chat],
        options: EmbedOptions,
        *,
        model: str | None,
        key_name: str,
        method: Literal["pooled", "input_mean"],
    ) -> Embeddings:
        served = self.served(model, key_name, "embed" if method == "pooled" else "generate")
        check_text_count(len(inputs), self.live().limits.prompts, "prompts", "input")
        check_pooling(served, options)
        blank = self._blank_request(served, key_name, options.salt)
        blank = replace(blank, method=method, normalizes=options.unit_length is not False)

        def encode(given: str | list[int] | Chat) -> tuple[EmbedRequest, bool]:
            ids, truncated = encode_input(given, served, options)
            return replace(blank, prompt_ids=ids), truncated

        result = await self._run_all(served, key_name, inputs, encode)
        return dataclasses.replace(result, vectors=finished(result.vectors, served, options))

    async def score(
        self, pairs: Sequence[tuple[str, str]], options: ScoreOptions, *, model: str | None, key_name: str
    ) -> Scores:
        """How well each (query, document) goes together, by a cross-encoder."""
        served = self.served(model, key_name, "rerank")
        blank, reranker = self._blank_request(served, key_name, options.salt), served.reranker
        assert reranker is not None

        def encode(pair: tuple[str, str]) -> tuple[EmbedRequest, bool]:
            ids, truncated, at = reranker.encode(pair, options)
            return replace(blank, prompt_ids=ids, method="score", second_text_at=at), truncated

        logits = await self._run_all(served, key_name, pairs, encode)
        values = [reranker.activation(row[0]) if options.activated else row[0] for row in logits.vectors]
        return Scores(logits.model, values, logits.prompt_tokens, logits.truncated)

    def transcription(self, task: SpeechTask, served: ServedModel, recording: Recording) -> Transcription:
        """It refuses what it can before the recording is decoded."""
        name, limits = served.settings.name, self.live().limits
        self.backend.check_queue(name, task.key_name)
        series = self._series(name, task.key_name)
        return Transcription(task, served, recording, backend=self.backend, series=series, limits=limits)

    def _blank_request(self, served: ServedModel, key_name: str, salt: str | None) -> EmbedRequest:
        check_salt(salt)
        return EmbedRequest(
            model=served.settings.name,
            id=secrets.token_hex(12),
            prompt_ids=[],
            cache_salt=cache_salt(self.live(), key_name, salt),
        )

    async def _run_all(
        self,
        served: ServedModel,
        key_name: str,
        inputs: Sequence[T],
        encode: Callable[[T], tuple[EmbedRequest, bool]],
    ) -> Embeddings:
        """In parts that fit the queue, which also bounds the memory that a long query, repeated, takes."""
        name, limits = served.settings.name, self.live().limits
        self.backend.check_queue(name, key_name)
        waiting, vectors, truncated = iter(inputs), list[list[float]](), list[bool]()

        def next_part() -> list[EmbedRequest]:
            part, room = [], limits.queue_tokens // 2
            for request, cut in map(encode, islice(waiting, min(limits.queue_requests, _PART_TEXTS))):
                part.append(request)
                truncated.append(cut)
                if (room := room - len(request.prompt_ids)) <= 0:
                    break
            return part

        async def vector_of(request: EmbedRequest) -> list[float]:
            results: list[Vector] = []
            await self.backend.run(request, ticket, results.append)
            return results[0].values

        part = await off_loop_if_large(next_part, inputs)
        prompt_tokens, later = sum(len(request.prompt_ids) for request in part), inputs[len(part) :]
        # A key's limits must know the whole, so the later parts are counted now and encoded again in turn.
        prompt_tokens += await off_loop_if_large(
            lambda: sum(len(encode(one)[0].prompt_ids) for one in later), later
        )
        ticket = Ticket(key_name, prompt_tokens, stepwise=True, fingerprint=served.settings.fingerprint)
        async with on_tab(ticket, len(inputs)), self.backend.admit(ticket):
            while part:
                vectors += await together(map(vector_of, part))
                part = await off_loop_if_large(next_part, inputs[len(vectors) :])
        self._series(name, key_name).count_prompt(prompt_tokens, ticket)
        if not all(math.isfinite(sum(vector)) for vector in vectors):
            raise NotANumber
        if tab := current_tab.get():
            tab.kind = "rerank" if served.settings.task == "rerank" else "embed"
            tab.meters.append(partial(Counts, 1, prompt_tokens))
        return Embeddings(name, vectors, prompt_tokens, truncated)
