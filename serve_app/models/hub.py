"""The one module that talks to the Hugging Face hub, and why a model could not be loaded."""

import errno
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import huggingface_hub as hub  # it imports its slow client only on use
from huggingface_hub import constants, errors

from serve_app.config.model import ModelSettings
from serve_app.core.errors import AdapterRefused, StartFailed

_PROBE_TIMEOUT_S = 10
_SMALL_FILES = ["config.json", "params.json", "generation_config.json", "sentence_bert_config.json"]
_SMALL_FILES += ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.j*"]
_SMALL_FILES += [
    "additional_chat_templates/tool_use.jinja",
    "config_sentence_transformers.json",
    "tekken.json",
    "preprocessor_config.json",
    "processor_config.json",
    "modules.json",
    "*_Pooling/config.json",
]


def small_files(model: ModelSettings, source: str, revision: str | None) -> Path:
    """The folder with the configs and tokenizer of `source`, the model or its tokenizer. No weights come."""
    from huggingface_hub.utils.tqdm import disable_progress_bars

    with explaining_failure(model, source):
        if local := _local_folder(source):
            return local
        try:
            with disable_progress_bars():  # the bar shows even when all files are cached
                return Path(hub.snapshot_download(source, revision=revision, allow_patterns=_SMALL_FILES))
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
            raise
        except Exception:
            # The cache may hold all that the model has, and still no record of that.
            for name in ("tokenizer_config.json", "tokenizer.json", "config.json"):
                if isinstance(path := hub.try_to_load_from_cache(source, name, revision=revision), str):
                    return Path(path).parent
            raise


def model_file(model: ModelSettings, name: str, *, download: bool = True) -> Path | None:
    """The file `name` of the model's folder or repository, if it has one and it is within reach."""
    with explaining_failure(model), suppress(errors.EntryNotFoundError):
        if local := _local_folder(model.model):
            return local / name if (local / name).is_file() else None
        path = hub.hf_hub_download(model.model, name, revision=model.revision, local_files_only=not download)
        return Path(path)
    return None


def adapter_folder(source: str, revision: str | None) -> tuple[Path, str | None]:
    """Where an adapter's files are, and for a hub id their commit. Blocks while it downloads."""
    from huggingface_hub.utils.tqdm import disable_progress_bars

    try:
        if local := _local_folder(source):
            return local, None
        with disable_progress_bars():
            wanted = ["adapter_config.json", "adapter_model.safetensors"]
            folder = Path(hub.snapshot_download(source, revision=revision, allow_patterns=wanted))
        return folder, folder.name
    except StartFailed:
        raise AdapterRefused(f"its folder '{source}' does not exist. It must be on every machine.") from None
    except Exception as error:
        why = _explain(error, ModelSettings(model=source, revision=revision))
        raise AdapterRefused(why.replace("'model' and 'tokenizer'", "'path'")) from error


def download_weights(model: ModelSettings) -> None:
    """Fetch ahead of the engine, where the progress bars can be seen."""
    small_files(model, model.model, model.revision)
    # Without the hub, the cache may still hold all that the engine needs. It will say if not.
    with explaining_failure(model), suppress(errors.LocalEntryNotFoundError):
        if not _local_folder(model.model) and not constants.HF_HUB_OFFLINE:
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
    if not sizes and not _local_folder(model.model):
        with suppress(Exception):  # the download will say what is wrong
            listed = hub.model_info(model.model, revision=model.revision, files_metadata=True).siblings or []
            sizes = {each.rfilename: each.size or 0 for each in listed}
    return sum(size for name, size in sizes.items() if re.fullmatch(r"model(-[\w-]+)?\.safetensors", name))


def go_offline_if_unreachable(models: Iterable[ModelSettings]) -> bool:
    """Spare this process and its children a time-out for every file. True if this call went offline."""
    if constants.HF_HUB_OFFLINE or all(_local_folder(model.model) for model in models):
        return False
    for _ in range(2):
        with suppress(Exception):  # any answer will do, and each client library has its own errors
            hub.get_session().head(constants.ENDPOINT, timeout=_PROBE_TIMEOUT_S)
            return False
    constants.HF_HUB_OFFLINE, os.environ["HF_HUB_OFFLINE"] = True, "1"
    return True


def tokenizer_revision(model: ModelSettings) -> str | None:
    """A revision names a commit of the model's repository, which another repository does not have."""
    return model.revision if model.tokenizer in (None, model.model) else None


@contextmanager
def explaining_failure(model: ModelSettings, source: str | None = None) -> Iterator[None]:
    """Turn whatever stops a model from loading into one `StartFailed`."""
    try:
        yield
    except StartFailed:
        raise
    except Exception as error:
        raise StartFailed(f"Cannot load '{source or model.model}': {_explain(error, model)}") from error


def _local_folder(source: str) -> Path | None:
    if (local := Path(source).expanduser()).exists():
        return local if local.is_dir() else local.parent
    if source.startswith(("/", ".", "~")):
        raise StartFailed(
            f"The folder '{source}' does not exist. It must be on every machine of the cluster."
        )
    return None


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
    if caused_by(errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled, errors.HfHubHTTPError):
        return (
            "it is not in the local cache, and the hub did not supply it. "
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
