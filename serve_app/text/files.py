"""Finding a model's small files, in a local folder or on the hub."""

import json
from pathlib import Path
from typing import Any

from serve_app.core.errors import StartFailed

_WANTED = (
    "config.json",
    "generation_config.json",
    "sentence_bert_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
)


def fetch(source: str, revision: str | None) -> Path:
    """The folder that holds the configs and tokenizer of `source`. No weights are downloaded."""
    if (local := Path(source).expanduser()).exists():
        return local if local.is_dir() else local.parent
    if source.startswith(("/", ".", "~")):
        raise StartFailed(
            f"The folder '{source}' does not exist. It must be on every machine of the cluster."
        )

    # The hub's client is slow to import, and a simulated or local model has no use for it.
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    try:
        with disable_progress_bars():  # the files are small, and the bar shows even when all are cached
            return Path(snapshot_download(source, revision=revision, allow_patterns=list(_WANTED)))
    except errors.GatedRepoError as error:
        raise StartFailed(
            f"'{source}' is gated. Accept its terms on the Hugging Face hub, and set HF_TOKEN to a token "
            "of that account."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise StartFailed(
            f"'{source}' has no revision '{revision}'. Name a branch, tag or commit."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise StartFailed(
            f"'{source}' is neither a local folder nor a model on the Hugging Face hub. Check its spelling, "
            "and set HF_TOKEN if it is private."
        ) from error
    except Exception as error:
        if cached := _cached(source, revision):
            return cached
        raise StartFailed(
            f"'{source}' is not in the local cache, and the Hugging Face hub did not supply it "
            f"({_cause(error)}). Check its spelling and the network, and set HF_TOKEN if it is gated."
        ) from error


def read_text(path: Path) -> str | None:
    """A file's text, however an editor saved it, or None if there is no such file."""
    if not path.is_file():
        return None
    try:
        data = path.read_bytes()
        return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise StartFailed(f"Cannot read {path}: {error}") from error


def read_json(path: Path) -> dict[str, Any]:
    """The object in a file, or an empty one if there is no such file."""
    try:
        document = json.loads(read_text(path) or "{}")
    except ValueError as error:
        raise StartFailed(f"{path} is not valid JSON: {error}") from error
    if not isinstance(document, dict):
        raise StartFailed(f"{path} must hold a JSON object.")
    return document


def _cached(source: str, revision: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    for name in ("tokenizer_config.json", "tokenizer.json", "config.json"):
        if isinstance(path := try_to_load_from_cache(source, name, revision=revision), str):
            return Path(path).parent
    return None


def _cause(error: BaseException) -> str:
    error = error.__cause__ or error
    status = getattr(getattr(error, "response", None), "status_code", None)
    return f"status {status}" if status else type(error).__name__
