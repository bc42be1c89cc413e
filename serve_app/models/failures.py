"""Why a model or an adapter could not be loaded, in words that name a remedy."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub import constants, errors

from serve_app.config.model import ModelSettings
from serve_app.core.errors import StartFailed

_NOT_SUPPLIED = (
    errors.LocalEntryNotFoundError,
    errors.OfflineModeIsEnabled,
    errors.HfHubHTTPError,
    errors.RevisionResolutionError,
)


class SourceUnavailable(StartFailed):
    """The hub or a bucket failed, and trying again may help."""


@contextmanager
def explaining_failure(model: ModelSettings, source: str | None = None) -> Iterator[None]:
    """Turn whatever stops a model from loading into one `StartFailed`."""
    try:
        yield
    except StartFailed:
        raise
    except Exception as error:
        why = explain(error, model.revision, trusts_code=model.trust_remote_code)
        raise StartFailed(f"Cannot load '{source or model.model}': {why}") from error


def is_temporary(error: BaseException) -> bool:
    """Whether a download failed for the hub, the network or the disk, and not because the hub said no."""
    if constants.HF_HUB_OFFLINE or _cause(error, errors.HFValidationError):
        return False
    status = _status(error)
    return status is None or status in (408, 429) or status >= 500


def explain(error: BaseException, revision: str | None, *, trusts_code: bool = False) -> str:
    if any(map(_is_full_disk, _causes(error))):
        return (
            f"the disk is full. Free space under {constants.HF_HUB_CACHE}, or set HF_HOME to a larger disk."
        )
    if _cause(error, errors.GatedRepoError):
        return "it is gated. Accept its licence on its hub page, and set HF_TOKEN to a token of that account."
    if _cause(error, errors.RevisionNotFoundError):
        return f"it has no revision '{revision}'. Name a branch, tag or commit that exists."
    if _cause(error, errors.RepositoryNotFoundError, errors.HFValidationError):
        return (
            "there is no such folder, and no such model on the hub. "
            "Check the spelling of 'model' and 'tokenizer'. For a private model, set HF_TOKEN."
        )
    if _cause(error, *_NOT_SUPPLIED):
        status = f" (HTTP {code})" if (code := _status(error)) else ""
        file = re.search(
            r"[\w/]+\.(json|jinja|safetensors)\b", str(_cause(error, errors.IncompleteSnapshotError))
        )
        return (
            f"{file[0] if file else 'it'} is not in the local cache, and the hub did not supply it{status}. "
            "Check the spelling, the network and HF_HUB_OFFLINE, or name a local folder."
        )
    if "trust_remote_code" in str(error) and not trusts_code:
        return "it ships code of its own. If you trust that code, set 'trust_remote_code: true'."
    return " ".join(str(error).split()) or type(error).__name__


def _is_full_disk(error: BaseException) -> bool:
    # The hub's fast downloader reports it only in words.
    return getattr(error, "errno", 0) in (errno.ENOSPC, errno.EDQUOT) or "No space left" in str(error)


def _status(error: BaseException) -> int | None:
    cause = _cause(error, errors.HfHubHTTPError)
    return cause.response.status_code if isinstance(cause, errors.HfHubHTTPError) else None


def _cause(error: BaseException, *kinds: type[BaseException]) -> BaseException | None:
    return next((cause for cause in _causes(error) if isinstance(cause, kinds)), None)


def _causes(error: BaseException) -> Iterator[BaseException]:
    seen: set[int] = set()
    cause: BaseException | None = error
    while cause is not None and id(cause) not in seen:
        seen.add(id(cause))
        yield cause
        cause = cause.__cause__ or cause.__context__
