"""The `forebay` command."""

import sys

import typer

from serve_app.cli.check import check
from serve_app.cli.plan import plan
from serve_app.cli.remote.apply import apply
from serve_app.cli.remote.chat import chat
from serve_app.cli.remote.keys import keys
from serve_app.cli.remote.output import harmless
from serve_app.cli.remote.status import events, status
from serve_app.cli.remote.usage import usage
from serve_app.cli.runpod_worker import runpod_worker
from serve_app.cli.serve import CONTEXT, serve
from serve_app.cli.up import up
from serve_app.core.errors import ForebayError

app = typer.Typer(
    help="An LLM server on Ray Serve and vLLM.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command(context_settings=CONTEXT)(serve)
for command in (up, check, plan, runpod_worker):
    app.command()(command)
for remote in (status, events, keys, usage, chat, apply):
    app.command(rich_help_panel="For a running server")(remote)


def main() -> None:
    try:
        app(prog_name="forebay")
    except ForebayError as error:
        print(harmless(f"forebay: {error}"), file=sys.stderr)
        sys.exit(1)
