"""The adapters of the live settings: which version each name stands for now, or why it is refused."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from serve_app.config.live import AdapterSettings, LiveSettings
from serve_app.core.adapters import Adapter
from serve_app.core.errors import AdapterRefused, ForebayError, ModelNotFound, Unavailable
from serve_app.core.status import AdapterStatus, Status
from serve_app.gateway.frontend.names import Names
from serve_app.gateway.frontend.served_model import ServedModel
from serve_app.gateway.text.chat.sandbox import compile_template
from serve_app.metrics.recorder import Recorder
from serve_app.models.adapter_checks import check_base, check_kind
from serve_app.models.adapter_files import Stamp, read_adapter, stamp_of
from serve_app.models.files import read_json, read_text
from serve_app.models.hub import adapter_folder
from serve_app.models.versions import Versions

logger = logging.getLogger("forebay")

# Before the hub is asked again: for an adapter that was refused, and after the hub itself failed.
_RETRY_S, _OUTAGE_RETRY_S = 30, 5
_STATUS_WAIT_S = 0.5
# Apart, so that a slow download holds up no folder, and neither holds up a look at a checked adapter.
_DOWNLOADS, _READS, _LOOKS = (ThreadPoolExecutor(4, f"forebay-adapter-{n}") for n in ("get", "read", "look"))
_COMMITS = ThreadPoolExecutor(1, "forebay-adapter-commit")  # one, so that a removal comes before an addition


@dataclass(frozen=True)
class _Version:
    adapter: Adapter | None = None
    rank: int | None = None
    problem: str | None = None
    may_pass: bool = False  # the fault is the hub's or the disk's, and not the adapter's


class _Entry:
    """One adapter's name in the settings, and the version that its files now hold."""

    def __init__(self, name: str, settings: AdapterSettings, model: ServedModel, versions: Versions) -> None:
        self.name, self.settings, self.model = name, settings, model
        self.version: _Version | None = None
        self._versions, self._key = versions, f"adapter/{name}/{settings.path}@{settings.revision}"
        self._place: tuple[Path, str | None] | None = None  # a hub id stays at the first commit that passes
        self._stamp: Stamp | None = None
        self._retry_at = 0.0
        self._checking: asyncio.Task[None] | None = None

    def check(self) -> "asyncio.Task[None]":
        """Bring `version` up to date with the files. Callers share one check."""
        if self._checking is None or self._checking.done():
            self._checking = asyncio.create_task(self._check())
        return self._checking

    def release(self) -> None:
        """Let an adapter that is added again start from its branch's newest commit."""

        def forget(commit: str) -> None:
            if self._versions.get(self._key) == commit:  # or another gateway has already added it again
                self._versions.pop(self._key, None)

        if self._place and self._place[1]:
            _COMMITS.submit(forget, self._place[1])

    async def _check(self) -> None:
        run, settings = asyncio.get_running_loop().run_in_executor, self.settings
        local = settings.path.startswith(("/", ".", "~"))
        try:
            if self._place is None:
                if time.monotonic() < self._retry_at:
                    return None
                agreed = None if local else await run(_COMMITS, self._versions.get, self._key)
                threads = _LOOKS if local else _DOWNLOADS
                self._place = await run(threads, adapter_folder, settings.path, agreed or settings.revision)
            # A write during the read leaves another stamp, and so is read at the next check.
            if (stamp := await run(_LOOKS, stamp_of, self._place[0])) != self._stamp:
                self._stamp, commit = stamp, self._place[1]
                version = await run(_READS, self._read, *self._place)
                if commit and await run(_COMMITS, self._versions.setdefault, self._key, commit) != commit:
                    self._place = self._stamp = None  # another gateway was first, with another commit
                    return await self._check()
                self.version = version
        except Exception as error:  # whatever the files hold, only this adapter is refused
            problem = str(error) if isinstance(error, ForebayError) else f"it cannot be read: {error!r}."
            may_pass = isinstance(error, Unavailable | OSError)
            if self.version != (refused := _Version(problem=problem, may_pass=may_pass)):
                logger.warning("The adapter '%s' is %s: %s", self.name, _state(refused), problem)
            self.version = refused
            if not local:  # a later commit may mend it
                self._place = self._stamp = None
                self._retry_at = time.monotonic() + min(_RETRY_S, _OUTAGE_RETRY_S if may_pass else _RETRY_S)
            if isinstance(error.__cause__, OSError) or not isinstance(error, AdapterRefused):
                self._stamp = None  # it may pass with no change to the files

    def _read(self, folder: Path, commit: str | None) -> _Version:
        files, model = read_adapter(folder), self.model
        rank = check_kind(files, model.settings)
        if self.settings.check_base_model:
            check_base(files, model.settings, model.text.description.config if model.text.description else {})
            _check_text(folder, model)
        path = self.settings.path if commit else str(folder.absolute())
        return _Version(Adapter(self.name, files.digest(), path, commit), rank)


def _check_text(folder: Path, model: ServedModel) -> None:
    """An adapter gets its base model's template and end tokens. Trainers save those that they used."""
    served = template.source if (template := model.family.templates.get("default")) else None
    options, tokenizer = read_json(folder / "tokenizer_config.json"), model.text.tokenizer
    own = read_text(folder / "chat_template.jinja") or options.get("chat_template")
    end = options.get("eos_token")
    end = end.get("content") if isinstance(end, dict) else end
    if served and isinstance(own, str) and own != served and _sample(own, model) != _sample(served, model):
        difference = "chat template"
    elif end and model.text.description and tokenizer.backend.token_to_id(end) not in tokenizer.eos_ids:
        difference = "end token"
    else:
        return
    raise AdapterRefused(
        f"it was trained with another {difference} than '{model.settings.name}' has. Give that model "
        "the adapter's folder as 'tokenizer'. If that does not matter, set 'check_base_model: false' for it."
    )


def _sample(template: str, model: ServedModel) -> str:
    turns = [{"role": role, "content": "Hello"} for role in ("user", "assistant", "user")]
    return compile_template(template, model.text.named_tokens)(turns, None, True, {})


def _state(version: _Version) -> Literal["unavailable", "refused"]:
    return "unavailable" if version.may_pass else "refused"


class Adapters:
    def __init__(
        self,
        names: Names,
        live: Callable[[], LiveSettings],
        recorder: Recorder,
        models: Mapping[str, ServedModel],
        versions: Versions,
    ) -> None:
        self._names, self._live, self._recorder = names, live, recorder
        self._models, self._versions = models, versions
        self._configured: Mapping[str, AdapterSettings] | None = None
        self._entries: dict[str, _Entry] = {}

    def set_models(self, models: Mapping[str, ServedModel]) -> None:
        """An adapter whose base model has changed is checked again."""
        self._models, self._configured = models, None
        self.follow_settings()

    def follow_settings(self) -> None:
        """Start to check the adapters that are new or changed."""
        if (configured := self._live().adapters) is self._configured:
            return
        old, self._entries, self._configured = self._entries, {}, configured
        for name, entry in old.items():
            was, now = entry.settings, configured.get(name)
            if now is None or (now.path, now.revision) != (was.path, was.revision):
                entry.release()
        for name, settings in configured.items():
            base = self._models[self._names.base_of(name).name]
            if name not in old or (entry := old[name]).settings != settings or entry.model is not base:
                entry = _Entry(name, settings, base, self._versions)
                entry.check()
            self._entries[name] = entry
        for name in old.keys() - configured.keys():
            self._names.retire(name)
            self._recorder.forget_adapter(name)

    async def current(self, name: str) -> Adapter:
        """The version for a new request. Files that were overwritten count as a replacement."""
        self.follow_settings()
        if (entry := self._entries.get(name)) is None:
            raise ModelNotFound(f"The adapter '{name}' has been removed.")
        wait_s = self._live().limits.queue_wait_s
        done, _ = await asyncio.wait([entry.check()], timeout=wait_s)
        if not done or (version := entry.version) is None:
            raise Unavailable(f"The adapter '{name}' was not read within {wait_s:g} s (queue_wait_s).", 5)
        if version.may_pass:
            raise Unavailable(f"The adapter '{name}' cannot be read now: {version.problem}", _OUTAGE_RETRY_S)
        if version.adapter is None:
            raise AdapterRefused(f"The adapter '{name}' is refused: {version.problem}", "model")
        return version.adapter

    async def describe(self, status: Status) -> list[AdapterStatus]:
        """With what the replicas in `status` have loaded or refused."""
        self.follow_settings()
        if not (entries := list(self._entries.values())):
            return []
        await asyncio.wait([entry.check() for entry in entries], timeout=_STATUS_WAIT_S)
        replicas = [(model.name, replica) for model in status.models for replica in model.replicas]
        loaded = Counter((model, digest) for model, replica in replicas for digest in replica.adapters)
        refused = {(model, d): why for model, each in replicas for d, why in each.refused_adapters.items()}
        described = []
        for entry in entries:
            one = AdapterStatus(name=entry.name, model=entry.model.settings.name, state="checking")
            described.append(one)
            if version := entry.version:
                one.digest, one.rank = version.adapter.digest if version.adapter else None, version.rank
                key = one.model, one.digest or ""
                one.problem, one.replicas = version.problem or refused.get(key), loaded[key]
                one.state = _state(version) if one.problem else "ready"
                one.commit = version.adapter.commit if version.adapter else None
        return described
