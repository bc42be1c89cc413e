"""Which model or adapter a client means."""

import re
from collections.abc import Callable, Iterable, Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import NamedTuple

from cachetools import FIFOCache

from serve_app.config.live import LiveSettings
from serve_app.config.model import ModelSettings
from serve_app.core.errors import ModelNotFound

_LONGEST_NAME = 1024
_RETIRED_NAMES = 4096
_JOINT = "\x1f"  # no adapter's name can hold it
# The names that programs made for a hosted API send, whatever the server has.
_HOSTED_NAME = re.compile(r"(.*/)?(gpt-|chatgpt-|codex-|o\d\b|claude-|gemini-|text-embedding-)")


class Named(NamedTuple):
    """What a name stands for: a model, or one of its adapters."""

    model: ModelSettings
    adapter: str | None = None

    @property
    def name(self) -> str:
        return self.adapter or self.model.name

    @property
    def access_names(self) -> Sequence[str]:
        """A key's list of models must have one of these. A model's names give no right to its adapters."""
        return [self.adapter] if self.adapter else self.model.names

    @property
    def stored_name(self) -> str:
        """For work that runs later. It finds this adapter of this model or nothing, never an alias."""
        return self.model.name if self.adapter is None else f"{self.model.name}{_JOINT}{self.adapter}"


def base_name(stored_name: str) -> str:
    return stored_name.partition(_JOINT)[0]


class Names:
    def __init__(self, models: Sequence[ModelSettings], live: Callable[[], LiveSettings]) -> None:
        self._live = live
        self._retired: FIFOCache[str, None] = FIFOCache(_RETIRED_NAMES)
        self._by_pattern: FIFOCache[str, Named | None] = FIFOCache(_RETIRED_NAMES)
        self.set_models(models)

    def set_models(self, models: Sequence[ModelSettings]) -> None:
        self._models = models
        self._exact = {name: Named(model) for model in models for name in model.names}
        # True even while none is listed, since the last one may just have been removed.
        self.has_adapters = any(model.lora for model in models)
        # Whether clients have a choice, so that even the older API formats must refuse an unknown name.
        self.strict = self.has_adapters or len({model.task for model in models}) < len(models)
        self._adapters_seen: object = None  # those for which `_by_pattern` holds

    def __contains__(self, name: object) -> bool:
        """Whether it is exactly a model's name or alias."""
        return name in self._exact

    def find(self, name: str) -> Named | None:
        """By its name or an alias; failing that in another letter case, and last by an alias with a `*`."""
        if exact := self._exact.get(name):
            return exact
        adapters = self._live().adapters
        base, joint, adapter = name.rpartition(_JOINT)
        if adapter in adapters and (not joint or self.base_of(adapter).name == base):
            return Named(self.base_of(adapter), adapter)
        name = name[:_LONGEST_NAME].strip().lower()
        alike = [Named(model) for model in self._models if name in map(str.lower, model.names)]
        alike += [Named(self.base_of(each), each) for each in adapters if each.lower() == name]
        if alike or joint or name in self._retired:
            return alike[0] if len(alike) == 1 else None
        if adapters is not self._adapters_seen:
            self._adapters_seen = adapters
            self._by_pattern.clear()
        if name not in self._by_pattern:
            self._by_pattern[name] = self._match_pattern(name, [each.lower() for each in adapters])
        return self._by_pattern[name]

    def _match_pattern(self, name: str, adapters: list[str]) -> Named | None:
        """A pattern takes no name that may be an adapter's or another model's, mistyped."""
        for model in self._models:
            for pattern in (alias.lower() for alias in model.aliases if "*" in alias):
                fits_adapters = self.has_adapters and (
                    not pattern.strip("*") or any(fnmatchcase(each, pattern) for each in adapters)
                )
                if fnmatchcase(name, pattern) and (not fits_adapters or _HOSTED_NAME.match(name)):
                    others = [*adapters, *(other.name for other in self._models if other is not model)]
                    return None if _resembles(name, others, 0.8) else Named(model)
        return None

    def singles_out(self, label: str) -> bool:
        """Whether the label finds something, and not only through the alias `*`, which takes any name."""
        if (named := self.find(label)) is None:
            return False
        own = (name.lower() for name in (named.name, *named.model.aliases) if name.strip("*"))
        return label in self._exact or any(fnmatchcase(label.strip().lower(), name) for name in own)

    def may_be_mistyped(self, label: str) -> bool:
        """Whether a label that need not be a name at all, as a RunPod endpoint's id, was meant as one."""
        return self.has_adapters or (len(self._models) > 1 and _resembles(label, self._exact, 0.6))

    def require(self, name: str) -> Named:
        if named := self.find(name):
            return named
        shown = name.rpartition(_JOINT)[2][:100].encode(errors="replace").decode()
        # Adapters are not listed: a key may have no right to know of them.
        adapters = ", or an adapter that /v1/models lists" * self.has_adapters
        listed = [model.name for model in self._models if self._live().is_open_to_all(model.names)]
        remedy = f"Choose from: {', '.join(listed)}{adapters}."
        if len(listed) < len(self._models):
            remedy = "/v1/models lists those that your key may use."
        raise ModelNotFound(f"The model '{shown}' is not served here. {remedy}")

    def base_of(self, adapter: str) -> ModelSettings:
        return self._exact[self._live().adapters[adapter].model].model

    def retire(self, adapter: str) -> None:
        """Keep an alias with a `*` from answering for an adapter that is gone."""
        self._retired[adapter.lower()] = None


def _resembles(name: str, others: Iterable[str], cutoff: float) -> bool:
    """With or without the owner's part of a hub id."""
    spellings = [spelling.lower() for other in others for spelling in {other, other.rpartition("/")[2]}]
    return bool(get_close_matches(name[:_LONGEST_NAME].lower(), spellings, 1, cutoff))
