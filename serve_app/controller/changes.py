"""What differs between two configs, and which differences may arrive over HTTP.

An operator's key is not a login on the cluster's machines. So it cannot change a setting that runs code
there, or that names a file to read back or to write.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from serve_app.config.model import ModelSettings
from serve_app.controller.release import Release, replica_settings
from serve_app.core.changes import Change, Effect

_NAMES_CODE = re.compile(r"cls|module|plugin|processors|remote_code")
_WORD, _HUB_ID = re.compile(r"[\w+-]*"), re.compile(r"\w[\w.-]*/\w[\w.-]*")


def changes(old: Release, new: Release) -> list[Change]:
    before, after = ({model.name: model for model in each.settings.models} for each in (old, new))
    found = [Change(f"model {name}", "removed") for name in before if name not in after]
    for name, model in after.items():
        if (earlier := before.get(name)) is None:
            found.append(Change(f"model {name}", "added"))
        elif settings := _differing(earlier.model_dump(), model.model_dump()):
            effect: Effect = (
                "in place" if replica_settings(earlier) == replica_settings(model) else "restarts"
            )
            found.append(Change(f"model {name}", effect, settings))
    if jobs := _differing(old.settings.jobs.model_dump(), new.settings.jobs.model_dump(), "jobs."):
        found.append(Change("gateways", "restarts", jobs))
    if live := _differing(_live(old, after), _live(new, before)):
        found.append(Change("live settings", "in place", live))
    return found


def needing_a_login(old: Release, new: Release) -> list[str]:
    """The settings of `new` that only `serve deploy`, or the owner of `forebay up`, may give."""
    found = _differing(_of_the_machines(old), _of_the_machines(new))
    before = {model.name: model for model in old.settings.models}
    for model in new.settings.models:
        allowed = _on_any_gpu(before[model.name]) if model.name in before else []
        found += [
            f"{model.name}: {name}" for name, value in _on_any_gpu(model) if (name, value) not in allowed
        ]
    return list(dict.fromkeys(found))


def _live(release: Release, others: Mapping[str, ModelSettings]) -> dict[str, Any]:
    """Only of the models that the other config has too, and with the scaling that each has by default."""
    names = [model.name for model in release.settings.models if model.name in others]
    return release.live.model_dump() | {
        "scaling": {name: release.live.scaling_of(name).model_dump() for name in names},
        "num_replicas": release.gateway.get("num_replicas"),
        "rollout_timeout_s": release.settings.rollout_timeout_s,
        "the order of models": names,
    }


def _of_the_machines(release: Release) -> dict[str, Any]:
    application = {key: value for key, value in release.config.items() if key not in ("args", "deployments")}
    own = {
        key: it for key, it in release.gateway.items() if key not in ("name", "user_config", "num_replicas")
    }
    return application | {
        "Gateway": own,
        "jobs.path": release.settings.jobs.path,
        "http.keys_file": release.live.http.keys_file,
        "http.access_log": release.live.http.access_log,
    }


def _on_any_gpu(model: ModelSettings) -> list[tuple[str, Any]]:
    """Each GPU type may have vLLM arguments of its own."""
    return [setting for variant in model.variants for setting in _code_and_files(variant)]


def _code_and_files(model: ModelSettings) -> Iterator[tuple[str, Any]]:
    if model.trust_remote_code:  # the trust was for the code of those sources
        sources = model.model, model.revision, model.tokenizer, model.tokenizer_revision
        others = (model.vllm.get(name) for name in ("code_revision", "hf_overrides", "speculative_config"))
        yield "trust_remote_code", (*sources, *others)
    if model.chat_template and not re.search(r"\{[{%]", model.chat_template):
        yield "chat_template", model.chat_template
    if model.shared_cache:  # replicas write and delete files there
        yield "shared_cache", model.shared_cache
    # vLLM has hundreds of arguments, and gains more. Those that name a class or a file are no plain word.
    for name, value in _leaves({"vllm": model.vllm, "image_processor": model.image_processor}):
        is_draft = name == "vllm.speculative_config.model" and _HUB_ID.fullmatch(str(value))
        is_plain = not isinstance(value, str) or _WORD.fullmatch(value) or is_draft
        if value and (not is_plain or _NAMES_CODE.search(name.replace("target_modules", ""))):
            yield name, value


def _leaves(block: Any, where: str = "") -> Iterator[tuple[str, Any]]:
    if not isinstance(block, dict | list):
        yield where, block
        return
    for key, value in block.items() if isinstance(block, dict) else enumerate(block):
        yield from _leaves(value, f"{where}.{key}".lstrip("."))


def _differing(old: Mapping[str, Any], new: Mapping[str, Any], where: str = "") -> list[str]:
    names = []
    for key in dict.fromkeys([*old, *new]):
        before, after = old.get(key), new.get(key)
        if isinstance(before, dict) and isinstance(after, dict):
            names += _differing(before, after, f"{where}{key}.")
        elif before != after:
            names.append(f"{where}{key}")
    return names
