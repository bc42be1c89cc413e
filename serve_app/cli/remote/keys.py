"""`forebay keys`."""

import sys
from typing import Annotated, Any, Literal
from urllib.parse import quote

from typer import Argument, Option

from serve_app.cli.remote.output import figure, parse_time, print_json, print_table, spelt
from serve_app.cli.remote.server import LOCAL_URL, ApiKey, Json, Server, Url
from serve_app.core.errors import ForebayError

Action = Literal["list", "show", "create", "update", "rotate", "revoke", "changes"]
_CALLS = {
    "show": ("GET", "/keys/{}"),
    "update": ("PATCH", "/keys/{}"),
    "rotate": ("POST", "/keys/{}/rotate"),
    "revoke": ("DELETE", "/keys/{}"),
}
_Count = Annotated[int | None, Option(rich_help_panel="For create and update")]
_Amount = Annotated[float | None, Option(rich_help_panel="For create and update")]


def _setting(help: str, *names: str) -> Any:
    return Option(*names, help=help, rich_help_panel="For create and update")


def keys(
    action: Action = Argument("list"),  # noqa: B008
    name: Annotated[str | None, Argument(help="The key's name.")] = None,
    tokens_per_day: _Count = None,
    tokens_per_month: _Count = None,
    cost_per_day: _Amount = None,
    cost_per_month: _Amount = None,
    requests_per_minute: _Count = None,
    tokens_per_minute: _Count = None,
    max_concurrent_requests: _Count = None,
    priority: _Count = None,
    weight: _Amount = None,
    models: Annotated[list[str] | None, _setting("A model that it may use. Repeat it.", "--model")] = None,
    role: Annotated[Literal["client", "operator"] | None, _setting("By default, client.")] = None,
    cache_group: Annotated[str | None, _setting("Share cached prompts with this group's keys.")] = None,
    expires: Annotated[str | None, _setting("A date in UTC, a duration such as 30d, or never.")] = None,
    unset: Annotated[list[str] | None, _setting("A setting to remove, such as tokens-per-day.")] = None,
    inherit: Annotated[
        bool, _setting("Take over an earlier key's name, items and usage.", "--inherit")
    ] = False,
    url: Url = LOCAL_URL,
    api_key: ApiKey = None,
    as_json: Json = False,
) -> None:
    """List, create, limit and revoke a running server's API keys."""
    given: dict[str, Any] = {
        "tokens_per_day": tokens_per_day,
        "tokens_per_month": tokens_per_month,
        "cost_per_day": cost_per_day,
        "cost_per_month": cost_per_month,
        "requests_per_minute": requests_per_minute,
        "tokens_per_minute": tokens_per_minute,
        "max_concurrent_requests": max_concurrent_requests,
        "priority": priority,
        "weight": weight,
        "models": models,
        "role": role,
        "cache_group": cache_group,
        "inherit": inherit or None,
    }
    settings = _settings(given, expires, unset or [])
    if settings and action not in ("create", "update"):
        raise ForebayError(f"Only 'create' and 'update' take a key's settings, and this is '{action}'.")
    if action == "update" and not settings:
        raise ForebayError("Give a setting to change, such as --tokens-per-day.")
    reply = _call(Server(url, api_key), action, name, settings)
    if as_json:
        print_json(reply)
    elif action == "changes":
        rows = (
            [spelt(it["time"]), it["by"], it["action"], it["name"], _listed(it["settings"])]
            for it in reply["data"]
        )
        print_table(("time (UTC)", "by", "action", "key", "settings"), rows)
    elif "secret" in reply:
        print(f"The secret of '{reply['name']}' is shown only this once:", file=sys.stderr)
        print(reply["secret"])
    else:
        titles = (
            "key",
            "status",
            "role",
            "source",
            "expires (UTC)",
            "tokens today",
            "tokens this month",
            "limits",
        )
        print_table(titles, map(_row, reply.get("data", [reply])))


def _settings(given: dict[str, Any], expires: str | None, unset: list[str]) -> dict[str, Any]:
    settings = {name: value for name, value in given.items() if value is not None}
    if expires is not None:
        settings["expires_at"] = None if expires == "never" else parse_time(expires, "--expires", ahead=True)
    for option in unset:
        name = option.lstrip("-").replace("-", "_")
        if (name := {"model": "models", "expires": "expires_at"}.get(name, name)) in settings:
            raise ForebayError(f"'{option}' is both set and unset. Keep one.")
        settings[name] = None
    return settings


def _call(server: Server, action: Action, name: str | None, settings: dict[str, Any]) -> Any:
    if action == "changes":
        return server.call("GET", "/key-changes", name=name)
    if action == "list" and name is None:
        return server.call("GET", "/keys")
    if not name:
        raise ForebayError(f"Name the key: forebay keys {action} NAME")
    if action == "create":
        return server.call("POST", "/keys", {"name": name, **settings})
    method, path = _CALLS.get(action, _CALLS["show"])
    return server.call(method, path.format(quote(name, safe="")), settings or None)


def _row(key: dict[str, Any]) -> list[Any]:
    spent, limits = key["spent"] or {}, dict(key["limits"])
    for name in limits.keys() & spent.keys():
        limits[name] = f"{figure(limits[name])} ({figure(max(limits[name] - spent[name], 0))} left)"
    return [
        *(key[field] for field in ("name", "status", "role", "source")),
        spelt(key["expires_at"]),
        spent.get("tokens_per_day"),
        spent.get("tokens_per_month"),
        _listed(limits),
    ]


def _listed(settings: dict[str, Any]) -> str:
    def shown(name: str, value: Any) -> Any:
        if value is None:
            return "removed"
        return spelt(value) if name == "expires_at" else " ".join(value) if isinstance(value, list) else value

    return "; ".join(f"{name} {shown(name, value)}" for name, value in settings.items())
