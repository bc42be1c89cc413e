"""Fetching a model's files. A source is a folder, a bucket's URL, or an id on the Hugging Face hub.

The hub's cache serves when the hub is out of reach. A file counts as absent only if the hub has said so,
now or at an earlier download.
"""

import json
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

import huggingface_hub as hub  # it imports its slow client only on use
from huggingface_hub import constants, errors

from serve_app.config.model import ModelSettings
from serve_app.core.errors import AdapterRefused, StartFailed, Unavailable
from serve_app.core.status import Download
from serve_app.models import bucket
from serve_app.models.failures import SourceUnavailable, explain, explaining_failure, is_temporary
from serve_app.models.files import is_bucket, local_folder

_PROBE_TIMEOUT_S = 10
_TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "tekken.json"]
_TOKENIZER_FILES += ["chat_template.j*", "additional_chat_templates/tool_use.jinja"]
_PROCESSOR_FILES = ["preprocessor_config.json", "processor_config.json", "chat_template.json"]
_SENTENCE_FILES = ["sentence_bert_config.json", "config_sentence_transformers.json"]
_CONFIGS = ["config.json", "params.json", "generation_config.json", *_SENTENCE_FILES, *_PROCESSOR_FILES]
_ADAPTER_FILES = ["adapter_config.json", "adapter_model.safetensors"]
# Mistral's own files, by the usual file that is read in preference to each.
_MISTRAL_FORMS = {"config.json": "params.json", "tokenizer.json": "tekken.json"}
# By task. An engine takes a file that it cannot fetch for absent, so these are in the cache before it starts.
_FOR_ENGINES = {
    "generate": ["modules.json"],
    "embed": ["modules.json", "*_Pooling/config.json", "*_Dense/config.json", "*_Dense/model.safetensors"],
}
# By task. A model would start without one of these and answer wrongly, so each must be there or known absent.
_DECISIVE = {"generate": ["generation_config.json"], "embed": ["modules.json", *_SENTENCE_FILES]}
_DECISIVE["transcribe"] = _DECISIVE["generate"]


def commit_of(source: str, revision: str | None) -> str:
    """The commit that `revision` names now, or named last if the hub does not say."""
    if is_bucket(source):
        return bucket.snapshot(source, revision).version
    try:
        return _resolve(source, revision)
    except Exception as error:
        kind = SourceUnavailable if is_temporary(error) else StartFailed
        raise kind(f"Cannot load '{source}': {explain(error, revision)}") from error


def small_files(model: ModelSettings, source: str, revision: str | None) -> Path:
    """The folder with the configs and tokenizer of `source`, the model or its tokenizer. No weights come."""
    patterns, decisive = _TOKENIZER_FILES, ["tokenizer_config.json"]
    if source == model.model:
        patterns = [*patterns, *_CONFIGS, *_FOR_ENGINES.get(model.task, ())]
        decisive += ["config.json", *_DECISIVE.get(model.task, ())]
    with explaining_failure(model, source):
        if local := local_folder(source):
            return local
        if is_bucket(source):
            return (files := bucket.snapshot(source, revision)).fetch(files.small_files)
        folder = _snapshot(source, revision, patterns, decisive)
        if "modules.json" in decisive and (listed := folder / "modules.json").is_file():
            for module in json.loads(listed.read_bytes()):
                if module["type"].endswith(("Pooling", "Dense")):
                    _file(source, folder.name, f"{module['path']}/config.json")
        return folder


def model_file(model: ModelSettings, name: str, *, download: bool = True) -> Path | None:
    """The model's file `name`, or None if it has none. Without `download`, also if it is not in the cache."""
    with explaining_failure(model):
        if local := local_folder(model.model):
            return local / name if (local / name).is_file() else None
        if is_bucket(model.model):
            files = (bucket.snapshot if download else bucket.cached_snapshot)(model.model, model.revision)
            path = files and files.fetch([name] if download else []) / name
            return path if path and path.is_file() else None
        if download:
            return _file(model.model, _resolve(model.model, model.revision), name)
        return _cached(model.model, model.revision, name)


def adapter_folder(source: str, revision: str | None) -> tuple[Path, str | None]:
    """Where an adapter's files are, and unless that is a folder, their version. Blocks while it downloads.

    Raises `Unavailable` if trying again may help, and else `AdapterRefused`.
    """
    try:
        if local := local_folder(source):
            return local, None
        wanted = [*_ADAPTER_FILES, "tokenizer_config.json", "chat_template.jinja"]
        if is_bucket(source):
            folder = bucket.snapshot(source, revision).fetch(wanted)
        else:
            folder = _snapshot(source, revision, wanted, _ADAPTER_FILES)
        return folder, folder.name
    except StartFailed as error:
        if "://" in source:
            cause = str(error).removeprefix(f"Cannot load '{source}': ")
            raise (Unavailable if isinstance(error, SourceUnavailable) else AdapterRefused)(cause) from None
        raise AdapterRefused(f"its folder '{source}' does not exist. It must be on every machine.") from None
    except Exception as error:
        kind = Unavailable if is_temporary(error) else AdapterRefused
        raise kind(explain(error, revision).replace("'model' and 'tokenizer'", "'path'")) from error


def download_weights(model: ModelSettings) -> None:
    """Fetch ahead of the engine, where the progress bars can be seen."""
    small_files(model, model.model, model.revision)
    if is_bucket(model.model):  # its replicas download it, and /status shows how far they are
        bucket.snapshot(model.model, model.revision).require_weights()
        return
    # Without the hub, the cache may still hold all that the engine needs. It will say if not.
    with explaining_failure(model), suppress(errors.LocalEntryNotFoundError):
        if not local_folder(model.model) and not constants.HF_HUB_OFFLINE:
            hub.snapshot_download(
                model.model,
                revision=model.revision,
                allow_patterns=["*.json", "*.safetensors"],
                ignore_patterns=["*/*", "consolidated*"],
            )


def with_local_files(model: ModelSettings) -> ModelSettings:
    """The settings for an engine, with a local folder in place of each bucket. Blocks while it downloads."""
    changes: dict[str, object] = {}
    if model.tokenizer and is_bucket(model.tokenizer):
        folder = small_files(model, model.tokenizer, tokenizer_revision(model))
        changes |= {"tokenizer": str(folder), "tokenizer_revision": None}
    if is_bucket(model.model) and model.spec.loads_weights:
        # A streaming loader reads what the bucket holds now, so that must still be the deployed version.
        files = bucket.snapshot(model.model, model.revision, afresh=_streams(model))
        files.require_weights()
        changes |= {"model": str(files.fetch(_needed(model, files))), "revision": None}
        if _streams(model):
            changes["vllm"] = model.vllm | {"model_weights": model.model.rstrip("/")}
    return model.model_copy(update=changes)


def download_progress(model: ModelSettings) -> Download | None:
    """How far this node is with `with_local_files`. None if no download from a bucket is under way."""
    if files := is_bucket(model.model) and bucket.cached_snapshot(model.model, model.revision):
        names = _needed(model, files)
        if (done := files.bytes_here(names)) < (total := files.size(names)):
            return Download(done, total)
    return None


def weights_bytes(model: ModelSettings) -> int:
    """The size of the weights that `download_weights` gives, without fetching them. 0 if it is unknown."""
    if is_bucket(model.model):
        return (files := bucket.snapshot(model.model, model.revision)).size(files.weights())
    folder = small_files(model, model.model, model.revision)
    sizes = {path.name: path.stat().st_size for path in folder.glob("*.safetensors") if path.exists()}
    if not sizes and not local_folder(model.model):
        with suppress(Exception):  # the download will say what is wrong
            listed = hub.model_info(model.model, revision=model.revision, files_metadata=True).siblings or []
            sizes = {each.rfilename: each.size or 0 for each in listed}
    return sum(size for name, size in sizes.items() if re.fullmatch(r"model(-[\w-]+)?\.safetensors", name))


def go_offline_if_unreachable(models: Iterable[ModelSettings]) -> bool:
    """Spare this process and its children a time-out for every file. True if this call went offline."""
    if constants.HF_HUB_OFFLINE or all(is_bucket(each.model) or local_folder(each.model) for each in models):
        return False
    for _ in range(2):
        with suppress(Exception):  # any answer will do, and each client library has its own errors
            hub.get_session().head(constants.ENDPOINT, timeout=_PROBE_TIMEOUT_S)
            return False
    constants.HF_HUB_OFFLINE, os.environ["HF_HUB_OFFLINE"] = True, "1"
    return True


def tokenizer_revision(model: ModelSettings) -> str | None:
    """A revision names a commit of the model's repository, which another repository does not have."""
    return model.tokenizer_revision or (model.revision if model.tokenizer in (None, model.model) else None)


def _streams(model: ModelSettings) -> bool:
    return str(model.vllm_arguments.get("load_format")).startswith("runai_streamer")


def _needed(model: ModelSettings, files: bucket.Snapshot) -> list[str]:
    weights = files.weights(consolidated=model.vllm_arguments.get("load_format") == "mistral")
    return files.small_files + [name for name in weights if "/" in name or not _streams(model)]


def _resolve(source: str, revision: str | None) -> str:
    try:
        return hub.resolve_revision(
            source, revision=revision, local_files_only=constants.HF_HUB_OFFLINE
        ).resolved
    except errors.RevisionNotFoundError:
        raise
    except errors.HfHubHTTPError:  # such as a 429, or no token for a model that is in the cache
        with suppress(errors.RevisionResolutionError):
            return hub.resolve_revision(source, revision=revision, local_files_only=True).resolved
        raise


def _snapshot(source: str, revision: str | None, patterns: list[str], decisive: list[str]) -> Path:
    """With no hub, the client compares the cache with its own listing of the commit, where it has one."""
    from huggingface_hub.utils.tqdm import disable_progress_bars

    commit = _resolve(source, revision)
    with disable_progress_bars():  # the bar shows even when all files are cached
        download = partial(hub.snapshot_download, source, revision=commit, allow_patterns=patterns)
        try:
            folder = Path(download())
        except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError):
            # If the cache will not do either, this error names the files that are missing.
            folder = Path(download(local_files_only=True, ignore_patterns=_dispensable(source, commit)))
        for name in decisive:
            _file(source, commit, name)
    return folder


def _dispensable(source: str, commit: str) -> list[str]:
    """The files that Transformers and vLLM may leave out of a cache, and whose lack makes no answer wrong."""
    names = [other for usual, other in _MISTRAL_FORMS.items() if _cached(source, commit, usual)]
    # With none of its processor's files, a model refuses images. A short outage must not bring that about.
    if constants.HF_HUB_OFFLINE and not any(_cached(source, commit, name) for name in _PROCESSOR_FILES):
        names += _PROCESSOR_FILES
    return names


def _cached(source: str, revision: str | None, name: str) -> Path | None:
    found = hub.try_to_load_from_cache(source, name, revision=revision)
    return Path(found) if isinstance(found, str) else None


def _file(source: str, commit: str, name: str) -> Path | None:
    """None only if the hub has said, now or earlier, that this commit has no such file."""
    if (cached := _cached(source, commit, name)) or _known_absent(source, commit, name):
        return cached
    try:
        return Path(hub.hf_hub_download(source, name, revision=commit))
    except errors.RemoteEntryNotFoundError:
        return None
    except errors.LocalEntryNotFoundError as error:
        raise errors.IncompleteSnapshotError(f"It lacks {name}.", snapshot_path="") from error


def _known_absent(source: str, commit: str, name: str) -> bool:
    if hub.try_to_load_from_cache(source, name, revision=commit) is not None:  # it has kept a 404
        return True
    with suppress(errors.CachedRepoTreeNotFoundError):
        return all(each.path != name for each in hub.get_cached_repo_tree(source, revision=commit))
    # Older clients kept no listing. Only a download of everything brings this file, and weights come last.
    marker = _cached(source, commit, ".gitattributes")
    return marker is not None and any(marker.parent.glob("*.safetensors"))
