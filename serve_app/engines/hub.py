"""A model's files, and why they could not be loaded."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import errors, hf_hub_download

from serve_app.config.model import ModelSettings
from serve_app.core.errors import StartFailed


def model_file(model: ModelSettings, name: str) -> Path | None:
    """The file `name` of the model's folder or repository, if it has one."""
    if Path(model.model).is_dir():
        path = Path(model.model, name)
        return path if path.is_file() else None
    try:
        return Path(hf_hub_download(model.model, name, revision=model.revision))
    except errors.EntryNotFoundError:
        return None


def tokenizer_revision(model: ModelSettings) -> str | None:
    """A revision names a commit of the model's repository, which another repository does not have."""
    return model.revision if model.tokenizer in (None, model.model) else None


@contextmanager
def explaining_failure(model: ModelSettings) -> Iterator[None]:
    """Turn whatever stops a model from loading into one `StartFailed`."""
    try:
        yield
    except StartFailed:
        raise
    except Exception as error:
        raise StartFailed(f"Cannot load '{model.model}': {_explain(error, model)}") from error


def _explain(error: BaseException, model: ModelSettings) -> str:
    causes = list(_causes(error))

    def caused_by(*kinds: type[BaseException]) -> bool:
        return any(isinstance(cause, kinds) for cause in causes)

    if caused_by(errors.GatedRepoError):
        return "it is gated. Accept its licence on its hub page, and set HF_TOKEN to a token of that account."
    if caused_by(errors.RevisionNotFoundError):
        return f"it has no revision '{model.revision}'. Name a branch, tag or commit that exists."
    if caused_by(errors.RepositoryNotFoundError, errors.HFValidationError):
        return (
            "there is no such folder, and no such model on the hub. "
            "Check the spelling of 'model' and 'tokenizer'. For a private model, set HF_TOKEN."
        )
    if caused_by(errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled):
        return (
            "it is not in the local cache, and the hub cannot be reached. "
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
