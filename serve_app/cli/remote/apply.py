"""`forebay apply`."""

import sys
import time
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from serve_app.cli.remote.output import print_json, print_table
from serve_app.cli.remote.server import LOCAL_URL, ApiKey, Json, NoAnswer, Server, Url
from serve_app.config.file import read_config
from serve_app.core.errors import ForebayError

_POLL_S = 0.5
_SILENCE_S = 120  # gateways that restart may be away for a while
_EFFECTS = {"added": "starts", "removed": "stops", "restarts": "restarts", "in place": "changes in place"}


def apply(
    file: Annotated[Path, Argument(help="A Ray Serve config file.")],
    dry_run: Annotated[bool, Option("--dry-run", help="Only show what would change.")] = False,
    url: Url = LOCAL_URL,
    api_key: ApiKey = None,
    as_json: Json = False,
) -> None:
    """Change a running server's config, and wait until that serves. Fails if the rollout does."""
    config, server = read_config(file), Server(url, api_key)
    ignored = [key for key in config.document if key != "applications"]
    ignored += ["other applications"] * (len(config.document["applications"]) > 1)
    if ignored:
        print(f"Ignored, since only Forebay's application is applied: {', '.join(ignored)}", file=sys.stderr)
    document = {"applications": [config.application]}
    applied = server.call("PUT", "/config", document, dry_run=str(dry_run).lower())
    if not as_json:
        _print_changes(applied["changes"])
    outcome = {"state": "not applied", "cause": None} if dry_run else _wait(server, applied["applied_s"])
    if as_json:
        print_json({"changes": applied["changes"], "state": outcome["state"], "cause": outcome["cause"]})
    if outcome["state"] == "failed":
        raise ForebayError(f"The rollout failed. {outcome['cause']}")
    if not as_json:
        print("This was a dry run, so nothing has changed." if dry_run else "The config serves.")


def _print_changes(changes: list[dict[str, Any]]) -> None:
    if changes:
        rows = ([each["what"], _EFFECTS[each["effect"]], ", ".join(each["settings"])] for each in changes)
        print_table(("what", "effect", "settings"), rows)
    else:
        print("No setting differs from the config that works now.")
    sys.stdout.flush()


def _wait(server: Server, applied_s: float) -> dict[str, Any]:
    """The server's `rollout_timeout_s` bounds the wait."""
    heard_s = time.monotonic()
    while True:
        try:
            now: dict[str, Any] = server.call("GET", "/config")
        except NoAnswer:
            if time.monotonic() - heard_s > _SILENCE_S:
                raise
        else:
            heard_s = time.monotonic()
            # Going back after a failure applies a config too.
            if now["applied_s"] != applied_s and now["state"] != "failed":
                return {"state": "failed", "cause": "Someone applied another config meanwhile."}
            if now["state"] != "rolling out":
                return now
        time.sleep(_POLL_S)
