"""The values of vLLM's flags: sizes such as `32k`, JSON, and `--lora-modules` in both its spellings."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from serve_app.core.errors import ConfigError

_SIZE = r"(\d+(?:\.\d+)?)([kmgtKMGT])"
_STRING_OR_SIZE = re.compile(rf'"(?:[^"\\]|\\.)*"|\b{_SIZE}\b')


def size(text: str) -> int:
    """A small letter counts in thousands, and a capital in 1024s."""
    if not (match := re.fullmatch(_SIZE, text.strip())):
        return int(text)
    number, unit = match.groups()
    power = 1 + "kmgt".index(unit.lower())
    return int(float(number) * 1000**power if unit.islower() else int(number) * 1024**power)


def json_with_sizes(text: str) -> Any:
    return json.loads(_STRING_OR_SIZE.sub(lambda match: str(size(match[0])) if match[1] else match[0], text))


def dotted_value(text: str) -> Any:
    for convert in (json.loads, size):
        try:
            return convert(text)
        except ValueError:
            continue
    return text


_A_SIZE = "a whole number, such as 32768, 32K or 32k"
_JSON = "JSON, in single quotes for the shell"

# By the type's name in the table of flags: what reads a value, and what it expects.
TYPES: dict[str, tuple[Callable[[str], Any], str]] = {
    "str": (str, "text"),
    "name": (lambda text: text.lower().replace("-", "_"), "a name"),
    "int": (int, "a whole number"),
    "float": (float, "a number"),
    "size": (size, _A_SIZE),
    "size_or_auto": (lambda text: -1 if text.strip().lower() == "auto" else size(text), _A_SIZE),
    "json": (json.loads, _JSON),
    "block": (json_with_sizes, _JSON),
    "json_or_str": (lambda text: json.loads(text) if text.lstrip().startswith("{") else text, _JSON),
}


class _Module(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    path: str
    base_model_name: str | None = None


def read_lora_modules(entries: list[str | None], model: str, notes: list[str]) -> dict[str, Any]:
    """The `adapters` of the live settings."""
    adapters = {}
    for module in map(_read_module, filter(None, entries)):
        if module.name in adapters:
            raise ConfigError(f"--lora-modules: '{module.name}' is given twice. Keep one.")
        if module.base_model_name not in (None, model):
            notes.append(f"Ignoring base_model_name in --lora-modules: '{module.name}' adapts '{model}'.")
        # Replicas do not start in the folder that this command ran in.
        folder = Path(module.path).expanduser()
        local = folder.exists() or module.path.startswith(".")
        adapters[module.name] = {"model": model, "path": str(folder.absolute()) if local else module.path}
    return adapters


def _read_module(entry: str) -> _Module:
    if entry.lstrip().startswith("{"):
        try:
            module = msgspec.json.decode(entry, type=_Module)
        except msgspec.DecodeError as error:
            raise ConfigError(f"--lora-modules: {entry[:200]} is not valid: {error}.") from None
    else:
        module = _Module(*entry.partition("=")[::2])
    if not (module.name and module.path):
        raise ConfigError(f"--lora-modules: expected NAME=PATH, or JSON with both, not '{entry[:200]}'.")
    return module
