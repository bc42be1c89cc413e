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
from serve_app.sizing.footprint import footprint, require_room

_LOGICAL_GPUS = 64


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
    if wide := next((model for model in config.settings.models if model.nodes > 1), None):
        raise StartFailed(
            f"A replica of '{wide.name}' spans {wide.nodes} nodes, and this command runs on one. Join the "
            "machines with 'ray start', and give the config to 'serve deploy'; 'forebay serve' writes it "
            "with --print-config. If this machine has all the GPUs, set 'nodes_per_replica: 1' or --nnodes 1."
        )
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
        types = [str(each.gpu) for each in model.variants if each.gpu]
        if types and not set(types).intersection(re.split(r"[\s-]", found[0])):
            raise StartFailed(
                f"'{model.name}' asks for 'gpu: {', '.join(types)}', and this machine has: {found[0]}."
            )
    count = limit or len(found) or _LOGICAL_GPUS
    require_room(config, count, gpu_bytes(), "--gpus gives" if limit else "this machine has")
    if found or not (on_gpus or limit):
        return {"num_gpus": limit} if limit else {}
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)  # Ray would check the logical GPUs against it
    return {
        "num_gpus": count,
        "resources": {f"accelerator_type:{each.gpu_type}": 1 for each in on_gpus if each.gpu},
    }


def _has_gpus_to_spare(config: ConfigFile, chosen: list[ModelSettings]) -> bool:
    scaling = config.live.scaling_of
    spare = len(nvidia_gpus().names)
    spare -= sum(model.gpus * scaling(model.name).max_replicas for model in config.settings.models)
    if spare < max(1, sum(scaling(model.name).min_replicas for model in chosen)):
        return False
    require_installed(chosen[0])
    return "cpu" not in version("torch")


def _fits_a_gpu(model: ModelSettings) -> bool:
    return footprint(model.model_copy(update={"gpus_per_replica": 1}), gpu_bytes(), neighbours=1).share < 1


def gpu_bytes() -> int | None:
    with TemporaryDirectory(prefix="forebay-gpus-") as folder:
        memory = gpu_memory(Gpu(os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0] or "0", folder))
    return None if memory.logical else memory.total_bytes
