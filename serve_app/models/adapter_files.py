"""An adapter's folder, as PEFT saves it: what it holds, and whether it has changed."""

import hashlib
import json
import math
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from serve_app.core.errors import AdapterRefused, ForebayError, StartFailed, Unavailable
from serve_app.models.files import read_json

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_HEADER_BYTES = 100_000_000  # the format's own limit

Stamp = tuple[tuple[int, ...], ...]


class _Tensor(msgspec.Struct):
    shape: tuple[int, ...] = ()
    data_offsets: tuple[int, int] = (0, 0)


@dataclass(frozen=True)
class AdapterFiles:
    folder: Path
    config: Mapping[str, Any]
    shapes: Mapping[str, tuple[int, ...]]  # by tensor name

    def digest(self) -> str:
        """Of the config and the weights. Blocks while it reads them all."""
        begun = hashlib.sha256(json.dumps(self.config, sort_keys=True).encode())
        with (self.folder / WEIGHTS).open("rb") as weights:
            return hashlib.file_digest(weights, lambda: begun).hexdigest()[:20]


def read_adapter(folder: Path) -> AdapterFiles:
    """Raises `AdapterRefused` or `Unavailable`."""
    try:
        return AdapterFiles(folder, _config(folder), _shapes(folder / WEIGHTS))
    except OSError as error:
        raise _kind(error)(f"{WEIGHTS} cannot be read: {error.strerror}.") from error


def copy_adapter(folder: Path, to: Path) -> AdapterFiles:
    """A copy that nobody else writes to, with the config in plain UTF-8."""
    config = _config(folder)
    try:
        (to / CONFIG).write_text(json.dumps(config))
        shutil.copyfile(folder / WEIGHTS, to / WEIGHTS)
    except OSError as error:
        raise _kind(error)(f"it cannot be copied to {to.parent}: {error.strerror}.") from error
    return read_adapter(to)


def stamp_of(folder: Path) -> Stamp:
    """Differs once a file has been written, replaced or removed."""

    def of_file(name: str) -> tuple[int, ...]:
        try:
            stat = (folder / name).stat()
        except OSError:
            return ()
        return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns

    return tuple(map(of_file, (CONFIG, WEIGHTS, "tokenizer_config.json", "chat_template.jinja")))


def _kind(error: OSError) -> type[ForebayError]:
    """A full disk or a network folder's fault may be temporary."""
    return AdapterRefused if isinstance(error, PermissionError | FileNotFoundError) else Unavailable


def _config(folder: Path) -> dict[str, Any]:
    for name in (CONFIG, WEIGHTS):
        if not (folder / name).is_file():
            pickled = name == WEIGHTS and (folder / "adapter_model.bin").is_file()
            remedy = "Its .bin file is a pickle: load it with PEFT, and save it again." if pickled else ""
            raise AdapterRefused(
                f"it has no {name}. {remedy or 'Name the folder that PEFT wrote with save_pretrained.'}"
            )
    try:
        return read_json(folder / CONFIG)
    except StartFailed as error:
        raise AdapterRefused(str(error)) from error


def _shapes(path: Path) -> dict[str, tuple[int, ...]]:
    """The safetensors library would map the file, and a writer that then cuts it would kill this process."""
    with path.open("rb") as file:
        header_bytes, data_bytes, tensors = int.from_bytes(file.read(8), "little"), math.inf, {}
        if header_bytes <= _HEADER_BYTES:
            try:
                tensors = msgspec.json.decode(file.read(header_bytes), type=dict[str, _Tensor])
                data_bytes = max((tensor.data_offsets[1] for tensor in tensors.values()), default=0)
            except (msgspec.DecodeError, UnicodeError):
                pass
    if 8 + header_bytes + data_bytes != path.stat().st_size:
        raise AdapterRefused(
            f"{WEIGHTS} is cut short, or is not a safetensors file. Copy it again; from Git, with LFS."
        )
    return {name: tensor.shape for name, tensor in tensors.items() if name != "__metadata__"}
