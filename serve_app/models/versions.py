"""One version of a model's files for every process, though a branch moves or a folder is overwritten."""

import hashlib
import re
from pathlib import Path
from typing import Protocol

from serve_app.config.model import ModelSettings
from serve_app.core.errors import StartFailed
from serve_app.models.description import is_speech_model
from serve_app.models.failures import SourceUnavailable
from serve_app.models.files import is_bucket, local_folder, read_json
from serve_app.models.hub import commit_of, model_file, small_files, tokenizer_revision

_TOKENIZERS = ("tokenizer.json", "tokenizer.model", "tekken.json")
_WEIGHTS = ("model*.safetensors", "consolidated*.safetensors", "pytorch_model*.bin")
_SAMPLES, _SAMPLE_BYTES = 64, 4096

_Source = tuple[str, str | None]  # a hub id, a bucket or a folder, and a revision


class _Shared(Protocol):
    def get(self, key: str, /) -> str | None: ...

    def setdefault(self, key: str, version: str, /) -> str: ...

    def pop(self, key: str, default: None, /) -> object: ...


Versions = _Shared | dict[str, str]
"""The version that was chosen under each key. The first writer wins."""


def version_keys(model: ModelSettings, replicas: str = "") -> dict[_Source, str]:
    """By source and revision. A folder's or a bucket's version lasts only while `replicas` is the same."""
    keys = {}
    for source, revision in filter(None, [*_sources(model), _draft(model)]):
        is_overwritable = is_bucket(source) or local_folder(source)
        keys[source, revision] = f"model/{model.name}/{source}@{replicas if is_overwritable else revision}"
    return keys


def pinned(model: ModelSettings, versions: Versions, replicas: str = "") -> ModelSettings:
    """The model with a commit in place of each branch or tag, and its task. Blocks while it asks the hub."""
    commits, stamps = dict[_Source, str](), dict[str, str]()
    for (source, revision), key in version_keys(model, replicas).items():
        if folder := local_folder(source):
            stamps[source] = versions.get(key) or versions.setdefault(key, _stamp(folder))
        else:
            commits[source, revision] = versions.get(key) or versions.setdefault(
                key, commit_of(source, revision)
            )
    settings = {"revision": (model.model, model.revision)}
    if model.tokenizer not in (None, model.model) or model.tokenizer_revision or not model.spec.loads_weights:
        settings["tokenizer_revision"] = _tokenizer(model)
    changes = {name: commits[source] for name, source in settings.items() if source in commits}
    model = recognised(model.at_version(changes, stamps))
    if (draft := _draft(model.as_configured)) in commits:
        speculation = {**model.vllm["speculative_config"], "revision": commits[draft]}
        model = model.model_copy(update={"vllm": {**model.vllm, "speculative_config": speculation}})
    return model


def recognised(model: ModelSettings) -> ModelSettings:
    """With the task that its config.json leaves no choice about. Blocks while it downloads that."""
    if model.task != "generate" or not model.spec.loads_weights:
        return model
    try:
        config = read_json(path) if (path := model_file(model, "config.json")) else {}
    except SourceUnavailable:
        raise
    except StartFailed:  # its start will say so
        return model
    return model.model_copy(update={"task": "transcribe"}) if is_speech_model(config) else model


def check_files(model: ModelSettings, *, weights: bool = True) -> None:
    """Before a process loads the model: its small files are whole, and a folder is still as it was pinned."""
    for source, revision in _sources(model):
        folder = small_files(model, source, revision)
        if stamp := model.folder_stamps.get(source):
            pairs = zip(stamp.split(":"), _stamp(folder, weights=weights).split(":"), strict=True)
            # The machine that made the stamp need not have had the weights.
            if any(then and now and then != now for then, now in pairs):
                raise StartFailed(
                    f"The folder '{source}' has other weights or another tokenizer than when its model was "
                    "deployed, and one model never mixes two versions. Put the files back, or roll out the "
                    "new ones: name another folder, or change a variable in the application's runtime_env."
                )


def _tokenizer(model: ModelSettings) -> _Source:
    return model.tokenizer or model.model, tokenizer_revision(model)


def _draft(model: ModelSettings) -> _Source | None:
    """Where on the hub the weights are that draft tokens in speculative decoding."""
    if not isinstance(speculation := model.vllm_arguments.get("speculative_config"), dict):
        return None
    source, revision = speculation.get("model"), speculation.get("revision")
    if source is None and "mtp" in str(speculation.get("method")):
        # These are in the model's own repository, which vLLM would read at its main branch.
        source, revision = model.model, revision or model.revision
    # The same key also takes a folder, the name of a method such as "ngram", or that of a class.
    is_hub_id = re.fullmatch(r"\w[\w.-]*/[\w.-]+", str(source)) and not local_folder(str(source))
    return (str(source), revision) if is_hub_id else None


def _sources(model: ModelSettings) -> list[_Source]:
    if not model.spec.loads_weights:  # its `model` is only a name
        return [_tokenizer(model)] if model.tokenizer else []
    return list(dict.fromkeys([(model.model, model.revision), _tokenizer(model)]))


def _stamp(folder: Path, *, weights: bool = True) -> str:
    """By content, since each machine's copy has its own times. Reading all the weights would take minutes."""
    tokenizer = b"".join(path.read_bytes() for name in _TOKENIZERS if (path := folder / name).is_file())
    samples, patterns = bytearray(), _WEIGHTS if weights else ()
    for path in next(filter(None, (sorted(folder.glob(pattern)) for pattern in patterns)), []):
        with path.open("rb") as file:
            last = max(path.stat().st_size - _SAMPLE_BYTES, 0)
            for sample in range(_SAMPLES + 1):
                file.seek(last * sample // _SAMPLES)
                samples += file.read(_SAMPLE_BYTES)
    return ":".join(hashlib.sha256(part).hexdigest()[:16] if part else "" for part in (tokenizer, samples))
