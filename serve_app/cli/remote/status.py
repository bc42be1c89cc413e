"""`forebay status` and `forebay events`."""

import json
import time
from collections import Counter
from contextlib import suppress
from typing import Annotated, Any

from typer import Option

from serve_app.cli.remote.output import harmless, print_json, print_table, spelt
from serve_app.cli.remote.server import LOCAL_URL, ApiKey, Json, NoAnswer, Server, Url
from serve_app.config.base import suggest
from serve_app.core.errors import ForebayError

_FOLLOW_EVERY_S = 1


def status(url: Url = LOCAL_URL, api_key: ApiKey = None, as_json: Json = False) -> None:
    """Show a running server's models and GPUs."""
    found = Server(url, api_key).call("GET", "/status")
    if as_json:
        print_json(found)
        return
    titles = ("model", "replicas", "wanted", "running", "queued", "tokens/s", "first token p95", "late")
    print_table(titles, map(_model_row, found["models"]))
    if hosts := [host for host in found["hosts"] if host["gpu_ids"]]:
        print()
        print_table(("gpu", "node", "awake", "asleep", "deployment"), map(_host_row, hosts))
    if found["adapters"]:
        print()
        titles_of_adapters = ("name", "model", "state", "replicas", "problem")
        rows = ([each[title] for title in titles_of_adapters] for each in found["adapters"])
        print_table(("adapter", *titles_of_adapters[1:]), rows)
    if notes := _notes(found):
        print(harmless("\n" + "\n".join(notes)))


def events(
    model: Annotated[str | None, Option(help="Only this model's.")] = None,
    follow: Annotated[bool, Option("--follow", "-f", help="Go on printing new ones.")] = False,
    url: Url = LOCAL_URL,
    api_key: ApiKey = None,
    as_json: Json = False,
) -> None:
    """Show a running server's latest swaps, rollouts and failures, oldest first."""
    server = Server(url, api_key)
    found = server.call("GET", "/status")
    names = [each["name"] for each in found["models"]]
    if model not in (None, *names, *(event["model"] for event in found["events"])):
        raise ForebayError(f"No model is named '{model}'. {suggest(str(model), names)}")
    if as_json and not follow:
        print_json(_events_of(found, model))
        return
    if not follow and not _events_of(found, model):
        print("There are no events.")
    shown: set[tuple[float, str]] = set()
    while True:
        for event in (latest := _events_of(found, model)):
            if (event["time"], event["message"]) not in shown:
                print(json.dumps(event) if as_json else _line(event), flush=True)
        if not follow:
            return
        shown = {(event["time"], event["message"]) for event in latest}
        time.sleep(_FOLLOW_EVERY_S)
        with suppress(NoAnswer):  # the loss of a gateway is an event worth waiting for
            found = server.call("GET", "/status")


def _model_row(model: dict[str, Any]) -> list[Any]:
    states = Counter(replica["state"] for replica in model["replicas"])
    p95_s, target = model["recent"]["first_token_p95_s"], model.get("first_token") or {}
    late = target.get("actual_miss_share")
    return [
        model["name"],
        ", ".join(f"{count} {state}" for state, count in states.items()) or "none",
        *(model[name] for name in ("target_replicas", "running", "queued")),
        round(model["tokens_per_second"]),
        p95_s and f"{p95_s:.2f} s",
        None if late is None else f"{late:.1%} (target {target['miss_share']:.1%})",
    ]


def _host_row(host: dict[str, Any]) -> list[Any]:
    awake = [
        each["model"] + ("" if each["state"] == "awake" else f" ({each['state']})")
        for each in host["workers"]
        if each["state"] != "asleep"
    ]
    asleep = [each["model"] for each in host["workers"] if each["state"] == "asleep"]
    gpus = ",".join(host["gpu_ids"]) + (" (leaving)" if host["state"] == "leaving" else "")
    nodes = ", ".join(node[:8] for node in (host["node"] or "", *host.get("other_nodes", ())))
    return [gpus, nodes, ", ".join(awake), ", ".join(asleep), host["group"]]


def _notes(found: dict[str, Any]) -> list[str]:
    notes = []
    for model in found["models"]:
        said = [model["problem"], (model.get("first_token") or {}).get("explanation")]
        for download in filter(None, (replica["download"] for replica in model["replicas"])):
            said.append(f"A replica has downloaded {download['done_bytes'] / download['total_bytes']:.0%}.")
        notes += [f"{model['name']}: {each}" for each in said if each]
    if cause := found["stopped_rollout"]:
        notes.append(f"The last config was not applied. {cause}")
    if cause := found["rejected_settings"]:
        notes.append(f"The last live settings were not applied. {cause}")
    return notes


def _events_of(found: dict[str, Any], model: str | None) -> list[dict[str, Any]]:
    return [event for event in found["events"] if model in (None, event["model"])]


def _line(event: dict[str, Any]) -> str:
    about = f"{event['model']}: " if event["model"] else ""
    requests = f" (requests: {event['requests']})" if event["requests"] else ""
    message = " ".join(harmless(f"{about}{event['message']}{requests}").split())
    return f"{spelt(event['time'], seconds=True)} UTC  {event['kind']:<19}  {message}"
