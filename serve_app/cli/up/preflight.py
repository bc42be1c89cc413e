"""Everything that can fail before Ray starts, so that it fails quickly and with one message."""

import os
import shutil
import socket
import ssl
import sys
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from serve_app.cli.up.gpus import check_gpus
from serve_app.cli.up.machine import memory_bytes
from serve_app.config.file import ConfigFile, variables_of
from serve_app.config.keys import Keys, check_keys
from serve_app.config.model import ModelSettings
from serve_app.core.errors import ConfigError, StartFailed
from serve_app.engines import check_memory, require_installed
from serve_app.gateway.text.chat.template import template_source
from serve_app.models.description import is_speech_model
from serve_app.models.files import read_json
from serve_app.models.hub import download_weights, go_offline_if_unreachable, model_file, small_files
from serve_app.sizing.fit import check_fit

_RAY_DISK_BYTES = 32 * 2**20


def prepare(config: ConfigFile, http_options: dict[str, Any], gpus: int | None = None) -> dict[str, Any]:
    """Check this machine and download the models. Returns the resources that Ray should pretend to have."""
    _check_listener(http_options)
    resources = check_machine(config, gpus)
    _check_disk()
    warnings.filterwarnings("ignore", "Not enough free disk space")  # the download's failure says it better
    _notice_if_offline(real := [model for model in config.settings.models if model.spec.loads_weights])
    for model in real:
        check_memory(model, memory_bytes())
        check_fit(model, download=True)
        if model.vllm_arguments.get("load_format") in (None, "auto", "hf", "safetensors"):
            print(f"Fetching {model.model}", flush=True)
            download_weights(model)
    return resources


def check_access(config: ConfigFile, host: str) -> Keys:
    """The gateway's own check of its keys, with the variables that the config will give it."""
    variables = dict(os.environ)
    gateway = (config.application.get("deployments") or [{}])[0]
    for holder in (config.application, gateway.get("ray_actor_options")):
        variables |= variables_of(holder)
    return check_keys(config.live, host, variables)


def check_machine(config: ConfigFile, gpus: int | None) -> dict[str, Any]:
    """The checks of GPUs and engines. Returns what `prepare` does."""
    resources = check_gpus(config, gpus)
    for model in config.settings.models:
        require_installed(model)
        if model.chat_template:
            template_source(model.chat_template)
    return resources


def detect_task(model: ModelSettings) -> str:
    """For a model that is named on the command line, where nothing says what it is for."""
    _notice_if_offline([model])
    config = read_json(path) if (path := model_file(model, "config.json")) else {}
    if isinstance(overrides := model.vllm.get("hf_overrides"), dict):
        config |= overrides
    if is_speech_model(config):
        return "transcribe"
    if any(str(name).endswith("ForSequenceClassification") for name in config.get("architectures") or ()):
        return "rerank"
    # The file in which sentence-transformers keeps its pooling marks an embedding model.
    if model_file(model, "modules.json", download=False):
        return "embed"
    folder = small_files(model, model.model, model.revision)
    return "embed" if (folder / "modules.json").exists() else "generate"


def _notice_if_offline(models: Iterable[ModelSettings]) -> None:
    if go_offline_if_unreachable(models):
        print("The model hub is out of reach, so only cached models can be used.", file=sys.stderr)


def _check_disk() -> None:
    for folder in ("/tmp", os.environ.get("RAY_TMPDIR", "/tmp")):
        if Path(folder).is_dir() and (free := shutil.disk_usage(folder).free) < _RAY_DISK_BYTES:
            raise StartFailed(
                f"The disk that holds {folder} is full: {free // 2**20} MiB are free, and Ray needs "
                f"{_RAY_DISK_BYTES // 2**20} for its logs. Free some space."
            )


def _check_listener(options: dict[str, Any]) -> None:
    host, port = options["host"], options["port"]
    if not isinstance(port, int) or not 0 < port < 65536:
        raise ConfigError(f"http_options.port: expected a number from 1 to 65535, not {port!r}.")
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "unknown host"
        raise StartFailed(f"Cannot listen on {host} port {port}: {cause}. Change --port or --host.") from None
    key, certificate = options.get("ssl_keyfile"), options.get("ssl_certfile")
    if bool(key) != bool(certificate):
        raise ConfigError("HTTPS needs both --ssl-keyfile and --ssl-certfile.")
    if key and certificate:
        try:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate, key, options.get("ssl_keyfile_password") or "")
        except OSError as error:
            raise StartFailed(
                f"Cannot use the certificate {certificate} with the key {key}: {error}"
            ) from None
