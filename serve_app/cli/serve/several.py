"""`forebay serve A B C`: each model takes the same flags, and the models take turns on the GPUs."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from serve_app.cli.serve.flags import flag
from serve_app.config.file import ConfigFile, parse_config
from serve_app.core.errors import ConfigError

_OF_ONE_MODEL = ("revision", "tokenizer", "tokenizer_revision", "lora_modules", "speculative_config")


def flags_of_each(models: Sequence[str], flags: dict[str, Any]) -> list[dict[str, Any]]:
    if len(models) < 2:
        return [flags]
    if given := [flag(name) for name in _OF_ONE_MODEL if name in flags]:
        raise ConfigError(
            f"{', '.join(given)}: this is for one model, and {len(models)} are named. Leave it out, add "
            "--print-config, set it for that model in the config, and run that with 'forebay up'."
        )
    names = flags.get("served_model_name") or models
    if len(names) != len(models):
        raise ConfigError(f"--served-model-name: give a name for each of the {len(models)} models, in order.")
    name, times = Counter(names).most_common(1)[0]
    if times > 1:
        raise ConfigError(f"'{name}' is named {times} times. For more replicas, use --max-replicas.")
    resting = {} if flags.get("data_parallel_size", 1) != 1 else {"min_replicas": 0}
    return [
        resting | flags | {"model": model, "served_model_name": [] if name == model else [name]}
        for model, name in zip(models, names, strict=True)
    ]


def joined(configs: Sequence[ConfigFile]) -> ConfigFile:
    """They differ only in their models and those models' scaling."""
    first, *others = configs
    for other in others:
        first.application["args"]["models"] += other.application["args"]["models"]
        _scaling(first).update(_scaling(other))
    return parse_config(first.document)


def _scaling(config: ConfigFile) -> dict[str, Any]:
    scaling: dict[str, Any] = config.application["deployments"][0]["user_config"]["scaling"]
    return scaling
