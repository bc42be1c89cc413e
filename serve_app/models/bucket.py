"""Fetching from `s3://` and `gs://` into a cache that all processes of a node share.

A bucket has no commits. A version is a digest of a folder's listing, and every read names the listed ETag.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

import msgspec
from filelock import FileLock
from huggingface_hub import constants

from serve_app.core.errors import StartFailed
from serve_app.models.failures import SourceUnavailable, explain
from serve_app.models.files import read_json

_SUBFOLDERS = re.compile(r".*_(Pooling|Dense)|additional_chat_templates")
_SMALL = re.compile(r".*\.(json|jinja|txt|model|tiktoken|py)")
_OF_TRAINING = ("trainer_state.json", "all_results.json", "train_results.json", "eval_results.json")
# A folder often holds the same weights in several forms. The first that it has is taken.
_FORMS = (
    r"(?!consolidated)[^/]*\.safetensors",
    r"consolidated[^/]*\.safetensors",
    r"pytorch_model[^/]*\.bin",
)
_PART_BYTES, _PARTS_AT_ONCE = 8 * 2**20, 16
_LATEST = "latest"

Listing = dict[str, tuple[int, str | None]]
"""Each file's size and ETag, by its name within the folder."""


@dataclass(frozen=True)
class Snapshot:
    """One version of a folder in a bucket. A file appears in `folder` only once it is whole."""

    url: str
    files: Listing

    @property
    def version(self) -> str:
        return hashlib.sha256(json.dumps(self.files, sort_keys=True).encode()).hexdigest()[:20]

    @property
    def folder(self) -> Path:
        return _cache_of(self.url) / self.version

    @property
    def small_files(self) -> list[str]:
        return [name for name in self.files if _SMALL.fullmatch(name)]

    def weights(self, *, consolidated: bool = False) -> list[str]:
        """`consolidated` asks for Mistral's own form."""
        forms = ([name for name in self.files if re.fullmatch(form, name)] for form in _FORMS[consolidated:])
        layers = [name for name in self.files if "/" in name and not _SMALL.fullmatch(name)]
        return next(filter(None, forms), []) + layers

    def size(self, names: Iterable[str]) -> int:
        return sum(self.files[name][0] for name in names)

    def bytes_here(self, names: Iterable[str]) -> int:
        """Whichever process downloads them."""
        return sum(_size_of(self._unfinished(name)) or _size_of(self.folder / name) for name in names)

    def require_weights(self) -> None:
        """An upload that is unfinished or went wrong lacks some of them."""
        if not self.weights():
            raise StartFailed(f"Cannot load '{self.url}': it has no weights, such as model.safetensors.")
        for index in ("model.safetensors.index.json", "pytorch_model.bin.index.json"):
            shards = set(read_json(self.fetch([index]) / index).get("weight_map", {}).values())
            if shards & set(self.weights()) and (missing := sorted(shards - self.files.keys())):
                raise StartFailed(f"Cannot load '{self.url}': it lacks {missing[0]}, which {index} lists.")

    def fetch(self, names: Iterable[str]) -> Path:
        """Returns `folder`, with those of the files that this version has. Blocks while it downloads."""
        if missing := [name for name in names if name in self.files and not (self.folder / name).exists()]:
            with _explaining_failure(self.url):
                store = _open(self.url)
            for name in missing:
                with _explaining_failure(self.url, name):
                    self._download(store, name)
        return self.folder

    def _download(self, store: Any, name: str) -> None:
        (size, etag), unfinished, path = self.files[name], self._unfinished(name), self.folder / name

        def read(start: int) -> Any:
            span = start, min(start + _PART_BYTES, size)
            return store.get(name, options={"range": span} | ({"if_match": etag} if etag else {})).bytes()

        for each in (unfinished, path):
            each.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{unfinished}.lock"):
            if path.exists():  # another process had the lock first
                return
            with unfinished.open("ab") as file, ThreadPoolExecutor(_PARTS_AT_ONCE) as threads:
                # Parts are written in order, so the file's length is where a broken download resumes.
                starts = range(file.tell(), size, _PART_BYTES)
                for first in range(0, len(starts), _PARTS_AT_ONCE):
                    file.writelines(threads.map(read, starts[first : first + _PARTS_AT_ONCE]))
                file.flush()
                os.fsync(file.fileno())
            unfinished.replace(path)

    def _unfinished(self, name: str) -> Path:
        return _cache_of(self.url) / f"{self.version}.unfinished" / name


def snapshot(url: str, version: str | None, *, afresh: bool = False) -> Snapshot:
    """With no `version`, what the bucket holds now, or held last if it cannot be reached."""
    if version and not afresh and (known := cached_snapshot(url, version)):
        return known
    try:
        with _explaining_failure(url):
            now = Snapshot(url, _list(_open(url)))
            if not now.files:
                raise StartFailed(f"Cannot load '{url}': there is no model's file directly in that folder.")
            _remember(now)
    except SourceUnavailable:
        if version or (known := cached_snapshot(url, None)) is None:
            raise
        return known
    if version not in (None, now.version):
        raise _changed(url, f"its files are at version {now.version}, not {version}")
    return now


def cached_snapshot(url: str, version: str | None) -> Snapshot | None:
    with suppress(OSError, msgspec.DecodeError):
        listing = (_cache_of(url) / f"{version or _LATEST}.json").read_bytes()
        return Snapshot(url, msgspec.json.decode(listing, type=Listing))
    return None


def _remember(now: Snapshot) -> None:
    now.folder.mkdir(parents=True, exist_ok=True)
    for name in (now.version, _LATEST):
        if cached_snapshot(now.url, name) != now:
            with NamedTemporaryFile(dir=now.folder.parent, delete=False) as file:
                file.write(msgspec.json.encode(now.files))
            Path(file.name).chmod(0o644)
            Path(file.name).replace(now.folder.parent / f"{name}.json")


def _cache_of(url: str) -> Path:
    url = url.rstrip("/")
    readable = re.sub(r"[^\w.-]+", "--", url)[-80:]
    return Path(constants.HF_HOME, "forebay", f"{readable}-{hashlib.sha256(url.encode()).hexdigest()[:8]}")


def _size_of(path: Path) -> int:
    with suppress(OSError):
        return path.stat().st_size
    return 0


def _list(store: Any) -> Listing:
    """Leaves out what no engine loads, so that a trainer's logs and checkpoints make no new version."""
    top = store.list_with_delimiter()
    objects = list(top["objects"])
    for folder in filter(_SUBFOLDERS.fullmatch, top["common_prefixes"]):
        objects += store.list_with_delimiter(folder)["objects"]
    loaded = re.compile(
        "|".join([_SMALL.pattern, *(f"(.*/)?{form}" for form in _FORMS), r"adapter_model\.bin"])
    )
    return {
        each["path"]: (each["size"], each["e_tag"])
        for each in objects
        if loaded.fullmatch(each["path"]) and each["path"] not in _OF_TRAINING
    }


def _open(url: str) -> Any:
    from obstore.store import GCSStore, S3Store

    bucket, _, prefix = url.partition("://")[2].strip("/").partition("/")
    is_s3 = url.lower().startswith("s3")
    store: Any = partial(S3Store, **_s3_access()) if is_s3 else partial(GCSStore, **_gcs_access())
    return store(
        bucket,
        prefix=prefix or None,
        # Plain HTTP is used only where an endpoint variable says so.
        client_options={"allow_http": True, "timeout": "10 min", "read_timeout": "30 s"},
        retry_config={"max_retries": 5},
    )


def _s3_access() -> dict[str, Any]:
    """AWS's own library finds credentials wherever its users keep them: variables, profiles or a role."""
    import boto3
    from obstore.auth.boto3 import Boto3CredentialProvider

    if (session := boto3.Session()).get_credentials() is None:
        return {"skip_signature": True}  # the bucket may be public
    provider = Boto3CredentialProvider(session, ttl=timedelta(minutes=10))
    if "AWS_REGION" in os.environ:  # boto3 reads only AWS_DEFAULT_REGION
        provider.config["region"] = os.environ["AWS_REGION"]
    return {"credential_provider": provider}


def _gcs_access() -> dict[str, Any]:
    emulator = os.environ.get("STORAGE_EMULATOR_HOST")
    return {"base_url": emulator, "skip_signature": True} if emulator else {}


def _changed(url: str, how: str) -> StartFailed:
    return StartFailed(
        f"Cannot load '{url}': {how}, and one model never mixes two versions. Put the files back, or roll "
        "out the new ones: name another folder, or set 'revision' to their version."
    )


@contextmanager
def _explaining_failure(url: str, name: str = "") -> Iterator[None]:
    """The library gives most statuses only in its message."""
    from obstore.exceptions import BaseError, PreconditionError

    try:
        yield
    except StartFailed:
        raise
    except PreconditionError:
        raise _changed(url, f"{name} has been overwritten") from None
    except Exception as error:
        said, start = str(error).partition("\n\nDebug source")[0], f"Cannot load '{url}':"
        status = found[1] if (found := re.search(r"status code: (\d{3})", said)) else ""
        code = found[1] if (found := re.search(r"<Code>(\w+)</Code>", said)) else f"HTTP {status}"
        if status == "404" or (isinstance(error, FileNotFoundError) and not error.errno):
            if name:
                raise _changed(url, f"{name} has been deleted") from None
            raise StartFailed(f"{start} there is no such bucket. Check its name, and the endpoint.") from None
        if status in ("400", "401", "403"):
            keys = "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"
            raise StartFailed(
                f"{start} access is refused ({code}). Every node needs credentials that may list and read "
                f"it, in {keys if url.lower().startswith('s3') else 'GOOGLE_APPLICATION_CREDENTIALS'}."
            ) from None
        if "configured region" in said:
            raise StartFailed(f"{start} the bucket is in another region. Set AWS_REGION.") from None
        if not isinstance(error, BaseError) or "credential" in said.lower():
            raise StartFailed(f"{start} {explain(error, None).partition(' Debug source')[0]}") from error
        what = f"the download of {name} broke off, and will resume" if name else "its server does not answer"
        raise SourceUnavailable(f"{start} {what}. {' '.join(said.split())[:400]}") from None
