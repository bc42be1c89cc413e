"""`forebay check`: find what is wrong with a config, with no GPU and no network."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from serve_app.config.file import ConfigFile, read_config
from serve_app.config.gpus import GPU_TYPES
from serve_app.config.keys import share_mismatches
from serve_app.config.live import AdapterSettings
from serve_app.config.model import ModelSettings
from serve_app.core.errors import ConfigError, ForebayError, StartFailed

if TYPE_CHECKING:
    from serve_app.gateway.text.family import Family


def check(config: Annotated[Path, typer.Argument(help="A Ray Serve config file.")]) -> None:
    """Check a config. Needs no GPU and no network."""
    from serve_app.cluster.serve_schema import check_serve_keys
    from serve_app.engines import check_settings
    from serve_app.sizing.fit import check_fit

    file = read_config(config)
    check_serve_keys(file.document)
    for model in file.settings.models:
        try:
            skipped: list[str] = []
            for each in model.variants:
                skipped += check_fit(each, download=False)
                skipped += check_settings(each, GPU_TYPES[each.gpu_type or "H100"])  # it runs every format
            family = _family(model, skipped)
        except ConfigError as error:
            raise ConfigError(f"{config}, model '{model.name}': {error}") from None
        scaling = file.live.scaling_of(model.name)
        print(f"{model.name}: {model.engine}, {scaling.min_replicas} to {scaling.max_replicas} replicas")
        if family and family.warning:
            print(f"  warning: {family.warning}")
        if len({each.precision() for each in model.variants}) > 1:
            found = ", ".join(f"{each.precision()} on the {each.gpu}" for each in model.variants)
            print(f"  warning: a stream cannot move between types whose precision differs: {found}.")
        for name in dict.fromkeys(skipped):
            print(f"  skipped: {name}")
        for name, adapter in file.live.adapters.items():
            if adapter.model in model.names:
                print(f"  adapter {name}: {_adapter_verdict(adapter, model)}")
    for warning in _access_warnings(file):
        print(f"warning: {warning}")
    print("The config is valid.")


def _access_warnings(file: ConfigFile) -> list[str]:
    """Keys that are wrong are an error. Keys that are absent may be on the cluster alone."""
    from serve_app.cli.up.preflight import check_access

    host = (file.document.get("http_options") or {}).get("host", "0.0.0.0")  # the default of `serve deploy`
    keys = check_access(file, "localhost")
    if keys.sources.unreadable:
        return [f"{keys.sources.unreadable} The names under 'shares' were not checked."]
    warnings = share_mismatches(file.live, keys)
    try:
        check_access(file, host)
    except ConfigError as error:
        if keys.sources.required and "host" in (file.document.get("http_options") or {}):
            raise
        warnings.append(f"Under `serve deploy`, it would not start with this machine's keys. {error}")
    return warnings


def _adapter_verdict(adapter: AdapterSettings, model: ModelSettings) -> str:
    """A refused adapter harms no other, and so does not make the config invalid."""
    from serve_app.models.adapter_checks import check_base, check_kind
    from serve_app.models.adapter_files import read_adapter

    if not (folder := Path(adapter.path).expanduser()).is_dir():
        return "not checked, since it is no folder on this machine"
    try:
        rank = check_kind(files := read_adapter(folder), model)
        if adapter.check_base_model:
            check_base(files, model, {})
    except ForebayError as error:
        return f"would be refused: {error}"
    return f"rank {rank}"


def _family(model: ModelSettings, skipped: list[str]) -> "Family | None":
    from serve_app.gateway.text.model import family_at_hand

    try:
        family, reason = family_at_hand(model), "it has not been downloaded"
    except StartFailed as error:  # a template's file may be only on the cluster's machines
        family, reason = None, str(error)
    if family is None and model.task == "generate":
        skipped.append(f"the chat template's tool format ({reason})")
    return family
