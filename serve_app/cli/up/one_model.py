"""The config for a model that is named on the command line."""

from typing import Any

from serve_app.cli.up.machine import nvidia_gpus
from serve_app.cli.up.preflight import notice_if_offline
from serve_app.config.file import GATEWAY, IMPORT_PATHS, ConfigFile, parse_config
from serve_app.config.model import ENGINE_FOR_CPUS, ENGINE_FOR_GPUS, ModelSettings
from serve_app.models.files import read_json
from serve_app.models.hub import model_file, small_files


def config_for_model(model: str) -> ConfigFile:
    gpus = len(nvidia_gpus().names)
    entry = {"model": model, "engine": ENGINE_FOR_GPUS if gpus else ENGINE_FOR_CPUS}
    notice_if_offline([settings := ModelSettings(model=model)])
    entry["task"] = detect_task(settings)
    return parse_config(document_of(entry, {"scaling": {model: {"max_replicas": gpus or 1}}}))


def document_of(model: dict[str, Any], live: dict[str, Any], **application: Any) -> dict[str, Any]:
    entry = {"name": "forebay", "import_path": IMPORT_PATHS[0], **application, "args": {"models": [model]}}
    return {"applications": [entry | {"deployments": [{"name": GATEWAY, "user_config": live}]}]}


def detect_task(model: ModelSettings) -> str:
    config = read_json(path) if (path := model_file(model, "config.json")) else {}
    if isinstance(overrides := model.vllm.get("hf_overrides"), dict):
        config |= overrides
    if any(str(name).endswith("ForSequenceClassification") for name in config.get("architectures") or ()):
        return "rerank"
    # The file in which sentence-transformers keeps its pooling marks an embedding model.
    if model_file(model, "modules.json", download=False):
        return "embed"
    return (
        "embed" if (small_files(model, model.model, model.revision) / "modules.json").exists() else "generate"
    )
