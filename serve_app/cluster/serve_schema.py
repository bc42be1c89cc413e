"""Checks Ray's part of a config. Ray itself passes over a misspelt key in silence."""

from typing import Any

from pydantic import BaseModel
from ray.serve.schema import (
    DeploymentSchema,
    HTTPOptionsSchema,
    RayActorOptionsSchema,
    ServeApplicationSchema,
    ServeDeploySchema,
)

from serve_app.config.base import suggest
from serve_app.config.file import validate
from serve_app.core.errors import ConfigError

_BLOCKS: dict[str, type[BaseModel]] = {
    "http_options": HTTPOptionsSchema,
    "applications": ServeApplicationSchema,
    "deployments": DeploymentSchema,
    "ray_actor_options": RayActorOptionsSchema,
}


def check_serve_keys(document: dict[str, Any]) -> None:
    _check_keys(ServeDeploySchema, document, "")
    validate(ServeDeploySchema, document, "")


def _check_keys(schema: type[BaseModel], block: Any, where: str) -> None:
    if isinstance(block, list):
        for position, entry in enumerate(block):
            _check_keys(schema, entry, f"{where.rstrip('.')}[{position}].")
    elif isinstance(block, dict):
        for key, value in block.items():
            if key not in schema.model_fields:
                raise ConfigError(
                    f"{where}{key}: unknown key. {suggest(str(key), list(schema.model_fields))}"
                )
            if key in _BLOCKS:
                _check_keys(_BLOCKS[key], value, f"{where}{key}.")
