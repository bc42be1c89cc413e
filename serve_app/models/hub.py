"""The one module that talks to the Hugging Face hub, and why a model could not be loaded."""

import errno
import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import huggingface_hub as hub  # it imports its slow client only on use
from huggingface_hub import constants, errors

from serve_app.config.model import ModelSettings
from serve_app.core.errors import AdapterRefused, StartFailed, Unavailable

_PROBE_TIMEOUT_S = 10
_TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "tekken.json"]
_TOKENIZER_FILES += ["chat_template.j*", "additional_chat_templates/tool_use.jinja"]
_CONFIGS = ["config.json", "params.json", "generation_config.json", "sentence_bert_config.json"]
_CONFIGS += ["config_sentence_transformers.json", "preprocessor_config.json", "processor_config.json"]
# By task. An engine takes a file that it cannot fetch for absent, so these are in the cache before it starts.
_FOR_ENGINES = {
    "generate": ["modules.json"],
    "embed": ["modules.json", "*_Pooling/config.json", "*_Dense/config.json", "*_Dense/model.safetensors"],
    "rerank": [],
}
# By task. A model would start without one of these and answer wrongly, so each must be there or known absent.
_DECISIVE = {
    "generate": ["generation_config.json"],
    "embed": ["modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"],
    "rerank": [],
}
_ADAPTER_FILES = ["adapter_config.json", "adapter_model.safetensors"]


class HubUnavailable(StartFailed):
    """The hub failed in a way that may pass."""


def commit_of(model: ModelSettings, source: str, revision: str | None) -> str:
    """The commit that `revision` names now, or named last if the hub does not say."""
    try:
        return _resolve(source, revision)
    except Exception as error:
        kind = HubUnavailable if _may_pass(error) else StartFailed
        why = _explain(error, model.model_copy(update={"revision": revision}))
        raise kind(f"Cannot load '{source}': {why}") from error


def small_files(model: ModelSettings, source: str, revision: str | None) -> Path:
    """The folder with the configs and tokenizer of `source`, the model or its tokenizer. No weights come."""
    patterns, decisive = _TOKENIZER_FILES, ["tokenizer_config.json"]
    if source == model.model:
        patterns = [*patterns, *_CONFIGS, *_FOR_ENGINES[model.task]]
        decisive += ["config.json", *_DECISIVE[model.task]]
    with explaining_failure(model, source):
        if local := local_folder(source):
            return local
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
        if download:
            return _file(model.model, _resolve(model.model, model.revision), name)
        cached = hub.try_to_load_from_cache(model.model, name, revision=model.revision)
        return Path(cached) if isinstance(cached, str) else None


def adapter_folder(source: str, revision: str | None) -> tuple[Path, str | None]:
    """Where an adapter's files are, and for a hub id their commit. Blocks while it downloads.

    Raises `Unavailable` if trying again may help, and else `AdapterRefused`.
    """
    try:
        if local := local_folder(source):
            return local, None
        wanted = [*_ADAPTER_FILES, "tokenizer_config.json", "chat_template.jinja"]
        folder = _snapshot(source, revision, wanted, _ADAPTER_FILES)
        return folder, folder.name
    except StartFailed:
        raise AdapterRefused(f"its folder '{source}' does not exist. It must be on every machine.") from None
    except Exception as error:
        why = _explain(error, ModelSettings(model=source, revision=revision))
        kind = Unavailable if _may_pass(error) else AdapterRefused
        raise kind(why.replace("'model' and 'tokenizer'", "'path'")) from error


def _resolve(source: str, revision: str | None) -> str:
    try:
        return hub.resolve_revision(source, revision=revision).resolved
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
        except errors.LocalEntryNotFoundError:
            download(local_files_only=True)  # its error names the files that are missing
            raise
        for name in decisive:
            _file(source, commit, name)
    return folder


def _file(source: str, commit: str, name: str) -> Path | None:
    """None only if the hub has said, now or earlier, that this commit has no such file."""
    if isinstance(cached := hub.try_to_load_from_cache(source, name, revision=commit), str):
        return Path(cached)
    if cached is not None or _known_absent(source, commit, name):
        return None
    try:
        return Path(hub.hf_hub_download(source, name, revision=commit))
    except errors.RemoteEntryNotFoundError:
        return None
    except errors.LocalEntryNotFoundError as error:
        raise errors.IncompleteSnapshotError(f"It lacks {name}.", snapshot_path="") from error


def _known_absent(source: str, commit: str, name: str) -> bool:
    with suppress(errors.CachedRepoTreeNotFoundError):
        return all(each.path != name for each in hub.get_cached_repo_tree(source, revision=commit))
    # Older clients kept no listing. Only a download of everything brings this file, and weights come last.
    marker = hub.try_to_load_from_cache(source, ".gitattributes", revision=commit)
    return isinstance(marker, str) and any(Path(marker).parent.glob("*.safetensors"))


def download_weights(model: ModelSettings) -> None:
    """Fetch ahead of the engine, where the progress bars can be seen."""
    small_files(model, model.model, model.revision)
    # Without the hub, the cache may still hold all that the engine needs. It will say if not.
    with explaining_failure(model), suppress(errors.LocalEntryNotFoundError):
        if not local_folder(model.model) and not constants.HF_HUB_OFFLINE:
            hub.snapshot_download(
                model.model,
                revision=model.revision,
                allow_patterns=["*.json", "*.safetensors"],
                ignore_patterns=["*/*", "consolidated*"],
            )


def weights_bytes(model: ModelSettings) -> int:
    """The size of the weights that `download_weights` gives, without fetching them. 0 if it is unknown."""
    folder = small_files(model, model.model, model.revision)
    sizes = {path.name: path.stat().st_size for path in folder.glob("*.safetensors") if path.exists()}
    if not sizes and not local_folder(model.model):
        with suppress(Exception):  # the download will say what is wrong
            listed = hub.model_info(model.model, revision=model.revision, files_metadata=True).siblings or []
            sizes = {each.rfilename: each.size or 0 for each in listed}
    return sum(size for name, size in sizes.items() if re.fullmatch(r"model(-[\w-]+)?\.safetensors", name))


def go_offline_if_unreachable(models: Iterable[ModelSettings]) -> bool:
    """Spare this process and its children a time-out for every file. True if this call went offline."""
    if constants.HF_HUB_OFFLINE or all(local_folder(model.model) for model in models):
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


@contextmanager
def explaining_failure(model: ModelSettings, source: str | None = None) -> Iterator[None]:
    """Turn whatever stops a model from loading into one `StartFailed`."""
    try:
        yield
    except StartFailed:
        raise
    except Exception as error:
        raise StartFailed(f"Cannot load '{source or model.model}': {_explain(error, model)}") from error


def local_folder(source: str) -> Path | None:
    if (local := Path(source).expanduser()).exists():
        return local if local.is_dir() else local.parent
    if source.startswith(("/", ".", "~")):
        raise StartFailed(
            f"The folder '{source}' does not exist. It must be on every machine of the cluster."
        )
    return None


def _may_pass(error: BaseException) -> bool:
    """Whether a download failed for the hub, the network or the disk, and not because the hub said no."""
    causes = list(_causes(error))
    if constants.HF_HUB_OFFLINE or any(isinstance(cause, errors.HFValidationError) for cause in causes):
        return False
    statuses = [cause.response.status_code for cause in causes if isinstance(cause, errors.HfHubHTTPError)]
    return not statuses or statuses[0] in (408, 429) or statuses[0] >= 500


def _explain(error: BaseException, model: ModelSettings) -> str:
    causes = list(_causes(error))

    def caused_by(*kinds: type[BaseException]) -> bool:
        return any(isinstance(cause, kinds) for cause in causes)

    # The hub's fast downloader reports a full disk only in words.
    if any(
        getattr(c, "errno", 0) in (errno.ENOSPC, errno.EDQUOT) or "No space left" in str(c) for c in causes
    ):
        return (
            f"the disk is full. Free space under {constants.HF_HUB_CACHE}, or set HF_HOME to a larger disk."
        )
    if caused_by(errors.GatedRepoError):
        return "it is gated. Accept its licence on its hub page, and set HF_TOKEN to a token of that account."
    if caused_by(errors.RevisionNotFoundError):
        return f"it has no revision '{model.revision}'. Name a branch, tag or commit that exists."
    if caused_by(errors.RepositoryNotFoundError, errors.HFValidationError):
        return (
            "there is no such folder, and no such model on the hub. "
            "Check the spelling of 'model' and 'tokenizer'. For a private model, set HF_TOKEN."
        )
    if caused_by(
        errors.LocalEntryNotFoundError,
        errors.OfflineModeIsEnabled,
        errors.HfHubHTTPError,
        errors.RevisionResolutionError,
    ):
        status = next(
            (f" (HTTP {c.response.status_code})" for c in causes if isinstance(c, errors.HfHubHTTPError)), ""
        )
        incomplete = next((c for c in causes if isinstance(c, errors.IncompleteSnapshotError)), "")
        file = re.search(r"[\w/]+\.(json|jinja|safetensors)\b", str(incomplete))
        return (
            f"{file[0] if file else 'it'} is not in the local cache, and the hub did not supply it{status}. "
            "Check the spelling, the network and HF_HUB_OFFLINE, or name a local folder."
        )
    if "trust_remote_code" in str(error) and not model.trust_remote_code:
        return "it ships code of its own. If you trust that code, set 'trust_remote_code: true'."
    return " ".join(str(error).split()) or type(error).__name__


def _causes(error: BaseException) -> Iterator[BaseException]:
    seen: set[int] = set()
    cause: BaseException | None = error
    while cause is not None and id(cause) not in seen:
        seen.add(id(cause))
        yield cause
        cause = cause.__cause__ or cause.__context__
