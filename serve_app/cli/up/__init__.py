"""`forebay up`: serve on a private Ray, in the foreground.

Runs in the command line. May import every package.
"""

import os
from pathlib import Path
from typing import Annotated

import typer

from serve_app.cli.up.machine import nvidia_gpus
from serve_app.config.engines import ENGINE_FOR_CPUS, ENGINE_FOR_GPUS
from serve_app.config.file import ConfigFile, document_of, parse_config, read_config, variables_of
from serve_app.config.model import ModelSettings
from serve_app.core.errors import ConfigError


def up(
    config: Annotated[Path | None, typer.Argument(help="A Ray Serve config file.")] = None,
    model: Annotated[
        str | None, typer.Option(help="A Hugging Face id or folder, in place of a config.")
    ] = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="By default the config's, or 8000.")
    ] = None,
    ssl_keyfile: Annotated[Path | None, typer.Option(help="Serve HTTPS with this private key.")] = None,
    ssl_certfile: Annotated[Path | None, typer.Option(help="The certificate for --ssl-keyfile.")] = None,
    allow_anonymous: Annotated[
        bool, typer.Option("--allow-anonymous", help="With no API keys, let anyone who can reach it call.")
    ] = False,
    gpus: Annotated[
        int | None,
        typer.Option(min=1, help="Use so many GPUs, or give logical ones to engines that need none."),
    ] = None,
) -> None:
    """Serve a config or a model on this machine. Ctrl-C drains; SIGHUP applies the config file again."""
    if config is not None and model is None:
        file = read_config(config)
        # Download where the replicas will look, and as whom. The hub's client reads these when imported.
        for name, value in variables_of(file.application).items():
            if name.startswith(("HF_", "HUGGING")):
                os.environ[name] = value
    elif model is not None and config is None:
        file = _config_for(model, gpus)
    else:
        raise ConfigError(
            "Give either a config file or --model, such as: forebay up --model openai-community/gpt2"
        )
    flags = {"host": host, "port": port, "ssl_keyfile": ssl_keyfile, "ssl_certfile": ssl_certfile}
    http_options = {"port": 8000, **(file.document.get("http_options") or {})}
    http_options |= {
        key: str(value) if isinstance(value, Path) else value for key, value in flags.items() if value
    }
    from serve_app.cli.up.foreground import serve_in_foreground

    serve_in_foreground(file, config, http_options, allow_anonymous=allow_anonymous, gpus=gpus)


def _config_for(model: str, limit: int | None) -> ConfigFile:
    from serve_app.cli.up.preflight import detect_task

    gpus = len(nvidia_gpus().names)
    engine = ENGINE_FOR_GPUS if gpus else ENGINE_FOR_CPUS
    entry = {"model": model, "engine": engine, "task": detect_task(ModelSettings(model=model))}
    return parse_config(document_of(entry, {"scaling": {model: {"max_replicas": limit or gpus or 1}}}))
