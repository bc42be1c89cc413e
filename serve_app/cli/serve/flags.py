"""The flags that `forebay serve` knows.

Importing vLLM takes about ten seconds, so they come from `vllm_flags.json`, which lists one release's.
Another release is asked for its own only when a command line needs that, and its answer is kept.
"""

import json
import os
import subprocess
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from serve_app.cli.up.machine import installed_vllm
from serve_app.config.engines import ENGINES

Table = dict[str, dict[str, Any]]

FLAGS_FILE = Path(__file__).with_name("vllm_flags.json")
_READER = "serve_app.engines.vllm.hooks.flags"
_TIMEOUT_S = 300

_MORE_FLAGS: Table = {
    "min_replicas": {"type": "int"},
    "max_replicas": {"type": "int"},
    "engine": {"type": "name", "choices": list(ENGINES)},
    "gpus": {"type": "int"},
    "print_config": {"type": "true"},
    "allow_anonymous": {"type": "true"},
    # Published command lines still have these, and they ask for nothing that Forebay would have to do.
    "disable_log_requests": {"type": "true"},
    "disable_frontend_multiprocessing": {"type": "true"},
    "enable_reasoning": {"type": "true"},
    "swap_space": {"type": "float"},
}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@cache
def known_flags() -> Table:
    """By their names with underscores. `learn_installed_flags` adds to this very table."""
    return {**_shipped()["flags"], **{name: entry | {"server": True} for name, entry in _MORE_FLAGS.items()}}


def learn_installed_flags() -> bool:
    """Add the installed vLLM's flags to those known. Returns whether that changed anything."""
    _, release = installed_vllm()
    if not release or release.partition("+")[0] == _shipped()["release"]:
        return False
    known = known_flags()
    news = {name: entry for name, entry in _flags_of(release).items() if name not in _MORE_FLAGS}
    changed = any(known.get(name) != entry for name, entry in news.items())
    known.update(news)
    return changed


@cache
def _shipped() -> dict[str, Any]:
    return dict(json.loads(FLAGS_FILE.read_bytes()))


@cache
def _flags_of(release: str) -> Table:
    caches = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    kept = Path(caches, "forebay", f"vllm-flags-{release}.json")
    with suppress(OSError, ValueError):
        return dict(json.loads(kept.read_bytes()))
    print(f"Reading the flags of vLLM {release}.", file=sys.stderr)
    with TemporaryDirectory(prefix="forebay-flags-") as folder:
        command = [sys.executable, "-m", _READER, str(written := Path(folder, "flags.json"))]
        try:
            subprocess.run(command, capture_output=True, timeout=_TIMEOUT_S, check=True)
        except subprocess.SubprocessError as error:
            log = (getattr(error, "stderr", None) or b"").decode(errors="replace")
            shipped, cause = _shipped()["release"], log.strip().rpartition("\n")[2]
            print(f"That failed, so only those of {shipped} are known. {cause}", file=sys.stderr)
            return {}
        text = written.read_bytes()
    with suppress(OSError):  # a home may be read-only
        kept.parent.mkdir(parents=True, exist_ok=True)
        kept.write_bytes(text)
    return dict(json.loads(text))
