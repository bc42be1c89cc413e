"""How much of a GPU a replica takes when models share GPUs."""

from contextlib import suppress

from serve_app.config.model import ModelSettings
from serve_app.core.errors import StartFailed
from serve_app.core.gpus import SLEEPER_BYTES, Footprint, share_beside_sleepers
from serve_app.models.hub import weights_bytes
from serve_app.sizing.memory import GIB

_LOGICAL_ENCODER_SHARE = 0.25


def footprint(model: ModelSettings, gpu_bytes: int | None, neighbours: int) -> Footprint:
    """Blocks, and may fetch config.json. A model that cannot be read gets an answer, and fails its start.

    `gpu_bytes` is the size of one GPU, or None for a logical one. `neighbours` is how many other models
    may come to sleep on its GPUs: 0 where there are GPUs for all, and it then takes them whole.
    """
    spec = model.spec
    if not spec.loads_weights:
        weight_bytes = int(model.simulated.weights_gib * GIB)
        return Footprint(share=model.simulated.gpu_share, weight_bytes=weight_bytes, sleeps=spec.sleeps)
    if not (neighbours and model.gpus):
        return Footprint()
    if gpu_bytes is None:  # the weights are in host memory already, so a sleep always drops them
        return Footprint(share=1 if model.task == "generate" else _LOGICAL_ENCODER_SHARE, sleeps=spec.sleeps)
    asleep = SLEEPER_BYTES / gpu_bytes
    share = share_beside_sleepers(asleep, neighbours)
    weight_bytes = 0
    with suppress(StartFailed):
        weight_bytes = weights_bytes(model)
    return Footprint(share=share, asleep_share=asleep, weight_bytes=weight_bytes, sleeps=spec.sleeps)
