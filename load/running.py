"""What the commands in this package do around their work."""

import json
import resource
import signal
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import typer
import uvloop

from load.client import LoadError
from load.trace import TraceError

T = TypeVar("T")


@contextmanager
def exit_on_error() -> Iterator[None]:
    """A command that cannot go on ends with one message and status 1."""
    try:
        yield
    except (LoadError, TraceError) as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(1) from None


def run(work: Coroutine[Any, Any, T]) -> T:
    """Run `work` under `exit_on_error`."""
    # Every stream is a socket, and servers started from here inherit the limit.
    with suppress(ValueError, OSError):
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (65536 if most < 0 else most, most))
    # Either signal must unwind the stack, so that child servers stop. A shell also starts background jobs
    # with SIGINT ignored, which children would inherit.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    with exit_on_error():
        return uvloop.run(work)


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise LoadError(f"Cannot make the folder {folder}: {error.strerror}. Give another --out.") from None


def write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, indent=1) + "\n")
