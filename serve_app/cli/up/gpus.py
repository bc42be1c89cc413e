"""Which of this machine's GPUs a config gets, and whether they are enough."""

import os
import re
from importlib.metadata import version
from tempfile import TemporaryDirectory
from typing import Any

from serve_app.cli.up.machine import nvidia_gpus
from serve_app.config.file import ConfigFile
from serve_app.config.model import ModelSettings
from serve_app.core.errors import StartFailed
from serve_app.core.gpus import Gpu
from serve_app.engines import require_installed
from serve_app.engines.gpus import gpu_memory
from serve_app.sizing.footprint import footprint

_LOGICAL_GPUS = 64
_ROUNDING = 1e-6


def given_gpus(config: ConfigFile, limit: int | None) -> list[str] | None:
    """Which of the models that need no GPU, and do not say, get one. None for all, if there is a `limit`.

    Otherwise only those that gain by a real one, and only if that crowds out no other model.
    """
    if limit is not None:
        return None
    undecided = (
        model for model in config.settings.models if model.gpus_per_replica is None and not model.gpus
    )
    chosen = [model for model in undecided if model.spec.loads_weights]
    has_room = chosen and _has_gpus_to_spare(config, chosen)
    return [model.name for model in chosen if has_room and _fits_a_gpu(model)]


def check_gpus(config: ConfigFile, limit: int | None) -> dict[str, Any]:
    """Returns the resources that Ray should have, where they differ from the machine's."""
    on_gpus = [model for model in config.settings.models if model.gpus]
    real = [model for model in on_gpus if model.spec.loads_weights]
    found = (gpus := nvidia_gpus()).names if real else []
    needy = [model for model in real if model.spec.uses_gpus or limit is None]
    if needy and not found:
        raise StartFailed(
            f"'{needy[0].name}' needs an NVIDIA GPU, and {gpus.why_none}. "
            "To serve on the CPU, choose the engine 'transformers', with no 'gpu' or 'gpus_per_replica'."
        )
    if found and (limit or 0) > len(found):
        raise StartFailed(f"--gpus is {limit}, and this machine has {len(found)}.")
    for model in real if found else ():
        if model.gpu and model.gpu not in re.split(r"[\s-]", found[0]):
            raise StartFailed(
                f"'{model.name}' asks for 'gpu: {model.gpu}', and this machine has: {found[0]}."
            )
    count = limit or len(found) or _LOGICAL_GPUS
    if (needed := _needed(config, on_gpus, count)) > count + _ROUNDING:
        raise StartFailed(
            f"Serving this needs {needed:.4g} GPUs, and {'--gpus gives' if limit else 'this machine has'} "
            f"{count}. Lower min_replicas, which are always awake, or the GPUs of one replica "
            "(gpus_per_replica, or --tensor-parallel-size)."
        )
    if found or not (on_gpus or limit):
        return {"num_gpus": limit} if limit else {}
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)  # Ray would check the logical GPUs against it
    return {
        "num_gpus": count,
        "resources": {f"accelerator_type:{each.gpu}": 1 for each in on_gpus if each.gpu},
    }


def _needed(config: ConfigFile, models: list[ModelSettings], count: int) -> float:
    """For the replicas that are always awake, or for the largest replica."""
    awake = [model.gpus * config.live.scaling_of(model.name).min_replicas for model in models]
    total: float = sum(awake)
    if total > count:
        gpu_bytes, neighbours = _gpu_bytes(), len(models) - 1
        shares = (footprint(model, gpu_bytes, neighbours).share for model in models)
        # Two replicas of one model gain nothing by sharing a GPU.
        total = max(*awake, sum(gpus * share for gpus, share in zip(awake, shares, strict=True)))
    return max([total, *(model.gpus for model in models)])


def _has_gpus_to_spare(config: ConfigFile, chosen: list[ModelSettings]) -> bool:
    scaling = config.live.scaling_of
    spare = len(nvidia_gpus().names)
    spare -= sum(model.gpus * scaling(model.name).max_replicas for model in config.settings.models)
    if spare < max(1, sum(scaling(model.name).min_replicas for model in chosen)):
        return False
    require_installed(chosen[0])
    return "cpu" not in version("torch")


def _fits_a_gpu(model: ModelSettings) -> bool:
    return footprint(model.model_copy(update={"gpus_per_replica": 1}), _gpu_bytes(), neighbours=1).share < 1


def _gpu_bytes() -> int | None:
    with TemporaryDirectory(prefix="forebay-gpus-") as folder:
        memory = gpu_memory(Gpu(os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0] or "0", folder))
    return None if memory.logical else memory.total_bytes
