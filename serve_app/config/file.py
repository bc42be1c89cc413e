"""Reading a Serve config file, and checking Forebay's part of it."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from serve_app.config.base import suggest
from serve_app.config.live import LiveSettings
from serve_app.config.settings import Settings
from serve_app.core.errors import ConfigError

GATEWAY = "Gateway"
IMPORT_PATHS = ("serve_app:build", "serve_app.build")

Schema = TypeVar("Schema", bound=BaseModel)


@dataclass(frozen=True)
class ConfigFile:
    document: dict[str, Any]
    application: dict[str, Any]  # Forebay's entry in the document
    settings: Settings
    live: LiveSettings
    gateways: int


class _StrictLoader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [key.value for key, _ in node.value]
        for position, (key, _) in enumerate(node.value):
            if key.value in keys[:position]:
                raise ConfigError(f"line {key.start_mark.line + 1}: '{key.value}' is set twice. Keep one.")
        return super().construct_mapping(node, deep)

    def construct_scalar(self, node: yaml.ScalarNode | yaml.MappingNode) -> str:
        if "\ufffd" in node.value:  # bytes that could not be decoded, which do no harm in a comment
            raise ConfigError(f"line {node.start_mark.line + 1} is not UTF-8 text. Save it as UTF-8.")
        # Refused and not mended, since `serve deploy` reads the same file by YAML's rule.
        if node.tag.endswith((":int", ":float")) and re.fullmatch(r"[-+]?0[\d_]+|.*:.*", node.value):
            raise ConfigError(
                f"line {node.start_mark.line + 1}: YAML reads {node.value} in base "
                f"{60 if ':' in node.value else 8}. Write a plain number, or put text in quotes."
            )
        return super().construct_scalar(node)


def read_config(path: Path | str) -> ConfigFile:
    document = read_yaml(path)
    try:
        return parse_config(document)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None


def read_yaml(path: Path | str) -> Any:
    try:
        raw = Path(path).read_bytes()
        text = raw.decode(json.detect_encoding(raw), errors="replace")
        # An example that was pasted from a web page may be indented with no-break spaces.
        return yaml.load(text.replace("\u00a0", " "), _StrictLoader)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        hint = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        raise ConfigError(f"{path}, line {line}: not valid YAML: {error.problem}.{hint}") from None
    except (yaml.YAMLError, ConfigError) as error:
        raise ConfigError(f"{path}: {error}") from None
    except ValueError as error:
        raise ConfigError(f"{path}: a date or number is not valid: {error}. Put text in quotes.") from None


def document_of(
    model: dict[str, Any], live: dict[str, Any], gateway: dict[str, Any] | None = None, **application: Any
) -> dict[str, Any]:
    """A Serve config for one model. `gateway` and `application` add Ray's own keys to those entries."""
    entry = {"name": "forebay", "import_path": IMPORT_PATHS[0], **application, "args": {"models": [model]}}
    entry["deployments"] = [{"name": GATEWAY, **(gateway or {}), "user_config": live}]
    return {"applications": [entry]}


def variables_of(entry: Any) -> dict[str, str]:
    """The environment variables that an application, or a deployment's `ray_actor_options`, sets."""
    try:
        return {str(name): str(value) for name, value in entry["runtime_env"]["env_vars"].items()}
    except (KeyError, TypeError, AttributeError):  # if the block is malformed, Ray says so
        return {}


def parse_config(document: Any) -> ConfigFile:
    applications = document.get("applications") if isinstance(document, dict) else None
    if not isinstance(applications, list):
        raise ConfigError("A Serve config needs an 'applications' list. See configs/cpu.yaml.")
    ours = [
        each for each in applications if isinstance(each, dict) and each.get("import_path") in IMPORT_PATHS
    ]
    if len(ours) != 1:
        raise ConfigError(
            f"applications: exactly one must have 'import_path: {IMPORT_PATHS[0]}'; {len(ours)} do."
        )
    application = ours[0]
    _drop_empty_values(document)
    for key in ("autoscaling_policy", "external_scaler_enabled"):
        if application.get(key):
            raise ConfigError(f"{key}: it would replace Forebay's autoscaler. Remove it.")
    settings = validate(Settings, application.get("args") or {}, "args")
    gateway = _gateway_entry(application.get("deployments") or [])
    gateways = gateway.get("num_replicas")
    live = parse_live(gateway.get("user_config"), settings)
    return ConfigFile(document, application, settings, live, gateways if isinstance(gateways, int) else 1)


def _drop_empty_values(block: Any) -> None:
    """An empty value means the default in Ray's part of the file too."""
    for entry in block if isinstance(block, list) else [block]:
        for key, value in list(entry.items()) if isinstance(entry, dict) else ():
            if value is None:
                del entry[key]
            elif key in ("http_options", "applications", "deployments"):
                _drop_empty_values(value)


def parse_live(user_config: Any, settings: Settings) -> LiveSettings:
    live = validate(LiveSettings, user_config or {}, "user_config")
    names = [model.name for model in settings.models]
    for name in live.scaling:
        if name not in names:
            raise ConfigError(f"user_config.scaling: no model is named '{name}'. {suggest(name, names)}")
    for model in settings.models:
        if live.scaling_of(model.name).min_on_demand and not model.spot:
            raise ConfigError(
                f"user_config.scaling.{model.name}: min_on_demand needs 'spot: true' on the model."
            )
    _check_adapters(live, settings)
    known = [*(name for model in settings.models for name in model.names), *live.adapters]
    for key_name, share in live.shares.items():
        for name in set(share.models or ()).difference(known):
            raise ConfigError(
                f"user_config.shares.{key_name}.models: no model is named '{name}'. {suggest(name, known)}"
            )
    _check_budgets(live, settings)
    embedders = [model.name for model in settings.models if model.task == "embed"]
    if live.dialects.embedding_model not in (None, *embedders):
        raise ConfigError(
            f"user_config.dialects.embedding_model: no model with 'task: embed' is named "
            f"'{live.dialects.embedding_model}'."
        )
    return live


def _check_budgets(live: LiveSettings, settings: Settings) -> None:
    tasks = {model.name: model.task for model in settings.models} | dict.fromkeys(live.adapters, "generate")
    for name, price in live.prices.items():
        if name not in tasks:
            raise ConfigError(f"user_config.prices: no model is named '{name}'. {suggest(name, list(tasks))}")
        # A speech model may be recognised only later, by its files.
        if tasks[name] == "generate" and not price.model_fields_set & {"output", "minute"}:
            raise ConfigError(f"user_config.prices.{name}: give 'output' too, since this model generates.")
    for name, share in live.shares.items():
        if share.has_budget and settings.jobs.store == "off":
            raise ConfigError(f"user_config.shares.{name}: a budget needs a store, and jobs.store is 'off'.")


def _check_adapters(live: LiveSettings, settings: Settings) -> None:
    """What is wrong with an adapter's files is found later, and refuses only that adapter."""
    models = {name: model for model in settings.models for name in model.names}
    for name, adapter in live.adapters.items():
        where = f"user_config.adapters.{name}"
        if not 0 < len(name) <= 256 or not name.isprintable() or name != name.strip():
            raise ConfigError(
                f"user_config.adapters: {name[:256]!r} cannot be a name. Use 1 to 256 printable characters, "
                "with no space at either end."
            )
        if name in models:
            raise ConfigError(f"{where}: a model has this name. Give the adapter its own.")
        if (model := models.get(adapter.model)) is None:
            raise ConfigError(
                f"{where}.model: no model is named '{adapter.model}'. {suggest(adapter.model, list(models))}"
            )
        if not model.lora or model.task != "generate":
            raise ConfigError(
                f"{where}.model: '{model.name}' takes no adapters. That needs 'lora: true' and "
                "'task: generate' in its settings."
            )


def validate(schema: type[Schema], data: Any, where: str) -> Schema:
    try:
        return schema.model_validate(data)
    except ValidationError as error:
        raise ConfigError("\n".join(_explain(where, dict(problem)) for problem in error.errors())) from None


def _explain(where: str, problem: dict[str, Any]) -> str:
    path = where + "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in problem["loc"])
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"] not in ("value_error", "missing") and not isinstance(problem["input"], dict | list):
        message += f", not {problem['input']!r}."
    return f"{path.lstrip('.')}: {message}"


def _gateway_entry(deployments: Any) -> dict[str, Any]:
    if not isinstance(deployments, list) or not all(isinstance(entry, dict) for entry in deployments):
        raise ConfigError(f"deployments: expected a list with one entry, 'name: {GATEWAY}'.")
    for entry in deployments:
        if entry.get("name") != GATEWAY:
            raise ConfigError(
                f"deployments: only '{GATEWAY}' may be listed, not '{entry.get('name')}'. An entry for a "
                "model would replace its GPU and its autoscaler. Set its bounds in user_config.scaling."
            )
    return deployments[0] if deployments else {}
