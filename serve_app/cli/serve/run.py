"""Fits a translated command line to this machine, and serves or prints it."""

import os
import sys
from contextlib import suppress
from pathlib import Path

import yaml

from serve_app.cli.serve.command_line import read_command_line, split_models
from serve_app.cli.serve.several import flags_of_each, joined
from serve_app.cli.serve.translate import Translation, translate
from serve_app.cli.up.machine import installed_vllm, nvidia_gpus
from serve_app.config.engines import ENGINE_FOR_CPUS, ENGINE_FOR_GPUS, ENGINES
from serve_app.config.file import ConfigFile
from serve_app.config.gpus import NODE_GPUS
from serve_app.config.keys import KEYS_VARIABLE
from serve_app.config.model import ModelSettings
from serve_app.core.errors import ConfigError, StartFailed


def run(words: list[str]) -> None:
    models, words = split_models(words)
    flags = read_command_line(words)
    printing, engine = flags.pop("print_config", False), flags.pop("engine", None)
    if (gpus := flags.pop("gpus", None)) is not None and gpus < 1:
        raise ConfigError(f"--gpus: expected 1 or more, not {gpus}.")
    # vLLM reads this too. Passing over it would leave the server open.
    if "api_key" not in flags and (key := os.environ.get("VLLM_API_KEY")):
        flags["api_key"] = [key]
    lines = list(map(translate, flags_of_each(models, flags)))
    export(line := lines[0])
    for each in lines if len(lines) > 1 else ():
        _cap_context(each, engine)
    config = joined([fit_to_machine(each, engine, printing) for each in lines])
    if "host" not in flags and not printing:
        line.notes.append("Listening on 127.0.0.1 alone. For other machines, add --host 0.0.0.0 and a key.")
    if printing:
        if "host" not in flags:
            # `forebay up` then listens on loopback, and a cluster on every address, with keys.
            del config.document["http_options"]["host"]
            line.notes.append(f"On a cluster it listens on every address, so set {KEYS_VARIABLE} there.")
        if gpus:
            line.notes.append(f"No config holds --gpus. Run this one with: forebay up FILE --gpus {gpus}")
        if Path(template := line.model.get("chat_template", "")).suffix in (".jinja", ".j2"):
            line.notes.append(f"The cluster's nodes need the file {template}.")
        line.notes += [f"No config holds a secret. Set {name} on the cluster." for name in line.secrets]
    for note in dict.fromkeys(note for each in lines for note in each.notes):
        print(note, file=sys.stderr)
    if printing:
        print(yaml.safe_dump(config.document, sort_keys=False, allow_unicode=True), end="")
        return

    from serve_app.cli.up.foreground import serve_in_foreground

    # Ray logs its driver's command line, and `ps` shows it to every user.
    title = (
        f"forebay serve {' '.join(each.model['model'] for each in lines)} --port {line.http_options['port']}"
    )
    serve_in_foreground(config, None, line.http_options, title if line.secrets else None, gpus=gpus)


def export(line: Translation) -> None:
    """Call this before the hub's client is used, since it reads its variables once."""
    keys = [os.environ.get(KEYS_VARIABLE), line.secrets.get(KEYS_VARIABLE)]
    os.environ.update(line.variables | line.secrets)
    if all(keys):
        os.environ[KEYS_VARIABLE] = "\n".join(map(str, keys))


def fit_to_machine(line: Translation, chosen: str | None, printing: bool = False) -> ConfigFile:
    has_gpu = bool(nvidia_gpus().names)
    # A config is often printed on one machine for another.
    spans = line.gpus > NODE_GPUS or line.model.get("nodes_per_replica", 1) > 1
    for_gpus = has_gpu or spans or (printing and line.needing_vllm)
    engine = chosen or (ENGINE_FOR_GPUS if for_gpus else ENGINE_FOR_CPUS)
    on_cpu = (
        bool(chosen) and not has_gpu and line.gpus == 1 and any("cpu" in part for part in installed_vllm())
    )
    if not (chosen or for_gpus):
        line.notes.append("No GPU is in sight, so the engine is Transformers, on the CPU.")
    line.use_engine(engine, on_cpu=on_cpu)
    line.config()  # what is wrong with the line is told before the hub is asked
    line.model["task"] = _task(line, engine, printing)
    return line.config()


def _cap_context(line: Translation, engine: str | None) -> None:
    """One --max-model-len must serve both a chat model and an embedder, whose context is far shorter."""
    from serve_app.models.description import describe_model

    if (tokens := line.model.get("context_tokens")) and ENGINES[engine or ENGINE_FOR_GPUS].loads_weights:
        overrides = {"hf_overrides": line.engine_flags.get("hf_overrides")}
        with suppress(StartFailed):  # reading its task meets that again
            longest = describe_model(
                ModelSettings(model=line.model["model"], vllm=overrides)
            ).longest_context_tokens
            if tokens > longest:
                del line.model["context_tokens"]
                line.notes.append(f"{line.model_name} keeps its own context, which is below --max-model-len.")


def _task(line: Translation, engine: str, printing: bool) -> str:
    from serve_app.cli.up.preflight import detect_task

    flags = line.engine_flags
    converted = {"embed": "embed", "classify": "rerank"}.get(flags.get("convert", ""))
    pooling = flags.get("runner") == "pooling"
    if converted or flags.get("runner") == "generate" or not ENGINES[engine].loads_weights:
        return converted or ("embed" if pooling else "generate")
    overrides = {"hf_overrides": flags.get("hf_overrides")}
    model = ModelSettings(model=line.model["model"], revision=line.model.get("revision"), vllm=overrides)
    try:
        task = detect_task(model)
    except StartFailed as error:
        if not printing:
            raise
        task = "generate"
        line.notes.append(f"Check 'task', which could not be read from the model. {error}")
    return "embed" if pooling and task == "generate" else task
