"""A model's folder on this machine, and reading its text files."""

import json
from pathlib import Path
from typing import Any

from serve_app.core.errors import StartFailed


def is_bucket(source: str) -> bool:
    return source.lower().startswith(("s3://", "gs://"))


def local_folder(source: str) -> Path | None:
    """None if `source` is a hub id or a bucket's URL."""
    if (local := Path(source).expanduser()).exists():
        return local if local.is_dir() else local.parent
    if source.startswith(("/", ".", "~")):
        raise StartFailed(
            f"The folder '{source}' does not exist. It must be on every machine of the cluster."
        )
    if "://" in source and not is_bucket(source):
        raise StartFailed(
            f"Cannot load '{source}': only s3:// and gs:// URLs are read. For the hub, give an id."
        )
    return None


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


def read_config(folder: Path) -> dict[str, Any]:
    """The model's config, in Transformers' format or else in Mistral's."""
    return read_json(folder / "config.json") or read_json(folder / "params.json")
