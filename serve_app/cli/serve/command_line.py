"""Reads a `vllm serve` command line as vLLM does, without importing vLLM."""

import argparse
import json
import re
from collections.abc import Iterator
from difflib import get_close_matches
from functools import cache, partial
from itertools import takewhile
from typing import Any, NoReturn

from serve_app.cli.serve.flags import flag, known_flags, learn_installed_flags
from serve_app.cli.serve.support import REMOVED
from serve_app.cli.serve.values import TYPES, dotted_value
from serve_app.config.file import read_yaml
from serve_app.core.errors import ConfigError


def split_models(words: list[str]) -> tuple[list[str], list[str]]:
    """The models that lead the line, and the line with the last of them alone.

    A stray word further on may be a key, which must not be sent to the hub as a model's name.
    """
    words = _cleaned(words)
    models = list(takewhile(lambda word: re.match(r"[\w./~]", word), words))
    return models, words[max(len(models) - 1, 0) :]


def read_command_line(words: list[str]) -> dict[str, Any]:
    """The values of the flags that were given, by their names with underscores."""
    given = parse_words(_cleaned(words))
    if path := given.pop("config", None):
        given = parse_words(list(_words_of_file(path))) | given
    if not given.get("model"):
        raise ConfigError("Name a model first, such as: forebay serve HuggingFaceTB/SmolLM2-135M-Instruct")
    return {name: value for name, value in given.items() if value is not None}


def _cleaned(words: list[str]) -> list[str]:
    # A script saved on Windows ends its line with a return, and a space after a backslash is a word.
    return [word.removesuffix("\r") for word in words if not word.isspace()]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        # An ambiguous flag is quoted with its value, which may be a key.
        message = re.sub(r"^(ambiguous option: [^=]*)=.*( could match)", r"\1\2", message)
        raise ConfigError(message.removeprefix("argument ").rstrip(".") + ".")


@cache
def _parser(*, abbreviations: bool) -> _Parser:
    parser = _Parser(add_help=False, argument_default=argparse.SUPPRESS, allow_abbrev=abbreviations)
    taken = set(map(flag, known_flags()))
    parser.add_argument("model_tag", nargs="?", default=None)
    for name, entry in known_flags().items():
        names = [flag(name), *entry.get("also", ())]
        if entry["type"] in ("bool", "true"):
            switch = argparse.BooleanOptionalAction if entry["type"] == "bool" else "store_true"
            parser.add_argument(*names, dest=name, action=switch)
            if off := [option for option in entry.get("off", ()) if option not in taken]:
                parser.add_argument(*off, dest=name, action="store_false")
        else:
            nargs = entry.get("nargs")
            const = True if nargs == "?" else None
            parser.add_argument(*names, dest=name, type=partial(_convert, entry), nargs=nargs, const=const)
    return parser


def _convert(entry: dict[str, Any], text: str) -> Any:
    if entry.get("optional") and text in ("", "None"):
        return None
    convert, expected = TYPES[entry["type"]]
    try:
        value = convert(text)
    except (ValueError, RecursionError):
        raise argparse.ArgumentTypeError(f"expected {expected}, not {text[:80]!r}") from None
    if (choices := entry.get("choices")) and value not in choices:
        raise argparse.ArgumentTypeError(f"expected one of {', '.join(map(str, choices))}, not {text!r}")
    return value


def parse_words(words: list[str]) -> dict[str, Any]:
    try:
        # What looks like an abbreviation may be the whole name of a flag that the table lacks.
        return _parse(words, abbreviations=False)
    except ConfigError:
        if learn_installed_flags():
            _parser.cache_clear()
    return _parse(words, abbreviations=True)


def _parse(words: list[str], *, abbreviations: bool) -> dict[str, Any]:
    namespace, unknown = _parser(abbreviations=abbreviations).parse_known_args(
        _join_dotted(list(_spell_out(words)))
    )
    if unknown:
        raise ConfigError(_explain_unknown(unknown))
    given = vars(namespace)
    if model := given.pop("model_tag", None):
        given["model"] = model
    return given


def _spell_out(words: list[str]) -> Iterator[str]:
    for word in words:
        if word.startswith("--"):
            yield re.sub(r"^[^.=]*", lambda name: name[0].replace("_", "-"), word)
        elif word.startswith("-O"):
            yield "--optimization-level"
            yield from filter(None, [word[2:].removeprefix("=")])
        else:
            yield word


def _join_dotted(words: list[str]) -> list[str]:
    """Turn `--a.b 1 --a.c+ x,y` into `--a {"b": 1, "c": ["x", "y"]}`."""
    plain: list[str] = []
    blocks: dict[str, dict[str, Any]] = {}
    rest = iter(words)
    for word in rest:
        name, equals, text = word.partition("=")
        if not re.match(r"--?[a-z][\w-]*\.", name):
            plain.append(word)
            continue
        if (value := text if equals else next(rest, None)) is None:
            raise ConfigError(f"{name}: expected one argument.")
        option, *path = name.removesuffix("+").split(".")
        addition = value.split(",") if name.endswith("+") else dotted_value(value)
        for key in reversed(path):
            addition = {key: addition}
        # `-cc.a` and `--compilation-config.b` fill one block.
        option = next(
            (flag(n) for n, each in known_flags().items() if option in each.get("also", ())), option
        )
        blocks[option] = merged(blocks.get(option), addition)
    return plain + [f"{option}={json.dumps(block)}" for option, block in blocks.items()]


def merged(old: Any, new: Any) -> Any:
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: merged(old.get(key), value) for key, value in new.items()}
    return old + new if isinstance(old, list) and isinstance(new, list) else new


def _words_of_file(path: str) -> Iterator[str]:
    document = read_yaml(path) or {}
    if not isinstance(document, dict):
        raise ConfigError(f"--config: {path} must map flags to values, such as 'max-model-len: 4096'.")
    if "applications" in document:
        raise ConfigError(f"--config: {path} is a Serve config. Run it with: forebay up {path}")
    for key, value in document.items():
        kind = known_flags().get(str(key).replace("-", "_"), {}).get("type")
        if value is True:
            yield f"--{key}"
        elif value is False:
            if kind != "true" and not str(key).startswith(("no-", "no_")):
                yield f"--no-{key}"
        elif isinstance(value, dict) or (isinstance(value, list) and kind == "json"):
            yield f"--{key}={json.dumps(value)}"
        elif isinstance(value, list):
            yield from [f"--{key}", *map(str, value)] if value else []
        elif value is not None:
            yield f"--{key}={value}"


def _explain_unknown(words: list[str]) -> str:
    """Names flags alone: any other word may be a key."""
    lines = []
    for option in (word.partition("=")[0] for word in words if re.match(r"--|-\w{1,4}$", word)):
        if remedy := REMOVED.get(option[2:].replace("-", "_")):
            lines.append(f"{option}: vLLM no longer has this flag. {remedy}")
            continue
        nearest = get_close_matches(option, map(flag, known_flags()), n=1, cutoff=0.75)
        advice = f"Did you mean {nearest[0]}?" if nearest else "Remove it."
        lines.append(f"{option}: neither vLLM nor Forebay has this flag. {advice}")
    return "\n".join(lines) or (
        f"{len(words)} of the words belong to no flag. Name the models first, put quotes around JSON, "
        "and give a switch such as --enforce-eager no value."
    )
