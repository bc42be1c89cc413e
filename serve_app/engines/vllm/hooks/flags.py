"""The flags of `vllm serve`, read from vLLM's own parser, which takes about ten seconds to import.

`python -m serve_app.engines.vllm.hooks.flags FILE` writes them as JSON, or fails if they cannot be read.
"""

import argparse
import json
import sys
from dataclasses import fields
from pathlib import Path
from typing import Any

# vLLM's functions that read a value, by the names that `cli/serve/values.py` has for them.
_TYPES = {
    "loads": "json",
    "parse_dataclass": "block",
    "union_dict_and_str": "json_or_str",
    "human_readable_int": "size",
    "human_readable_int_or_auto": "size_or_auto",
    "int": "int",
    "float": "float",
}
# If these come out otherwise, the parser is no longer built as this module expects.
_EXPECTED = {"max_model_len": "size_or_auto", "max_num_seqs": "int", "enforce_eager": "bool", "port": "int"}


def vllm_parser() -> Any:
    from vllm.entrypoints.cli.serve import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    return make_arg_parser(FlexibleArgumentParser())


def read_flags() -> dict[str, dict[str, Any]]:
    from vllm.engine.arg_utils import AsyncEngineArgs

    of_engine, parser = {field.name for field in fields(AsyncEngineArgs)}, vllm_parser()
    actions = [each for each in parser._actions if each.option_strings and each.dest != "help"]
    flags = {each.dest: _describe(parser, each, each.dest in of_engine) for each in actions}
    for name, kind in _EXPECTED.items():
        if flags.get(name, {}).get("type") != kind:
            raise LookupError(f"This vLLM's parser does not describe '{name}' as Forebay expects.")
    return flags


def _describe(parser: Any, action: Any, of_engine: bool) -> dict[str, Any]:
    convert, optional = action.type, False
    while (name := getattr(convert, "__name__", "str")) in ("_optional_type", "_parse_type"):
        convert, optional = convert.__closure__[0].cell_contents, optional or name == "_optional_type"
    kind = _TYPES.get(name) or ("name" if _folds_case(convert) else "str")
    if action.nargs == 0:
        kind = "bool" if isinstance(action, argparse.BooleanOptionalAction) else "true"
    usual = action.dest.replace("_", "-")
    others = [each for each in action.option_strings if each not in (f"--{usual}", f"--no-{usual}")]
    off = [each for each in others if action.nargs == 0 and not _turns_on(parser, action, each)]
    entry = {
        "type": kind,
        "server": not of_engine,
        "also": [each for each in others if each not in off],
        "off": off,
        "nargs": action.nargs,
        "optional": optional,
        "choices": sorted((each for each in action.choices or () if each is not None), key=str),
    }
    return {key: value for key, value in entry.items() if value}


def _folds_case(convert: Any) -> bool:
    try:
        return bool(convert("A-B") == "a_b")
    except Exception:  # it takes no such text
        return False


def _turns_on(parser: Any, action: Any, option: str) -> bool:
    action(parser, namespace := argparse.Namespace(), None, option)
    return bool(getattr(namespace, action.dest))


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(read_flags()), encoding="utf-8")
