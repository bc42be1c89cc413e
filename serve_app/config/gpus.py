"""The GPU types that a config may name."""

import re
from dataclasses import dataclass

NODE_GPUS = 8  # the most that a node is taken to have


@dataclass(frozen=True)
class GpuType:
    name: str  # as Ray names it, which is the same for every memory size
    memory_gib: float  # what CUDA can use, a little under the figure on the box
    largest_gib: float  # the same, for the largest GPU sold under this name
    capability: float  # NVIDIA's compute capability

    @property
    def has_bfloat16(self) -> bool:
        return self.capability >= 8.0


GPU_TYPES = {
    gpu.name: gpu
    for gpu in (
        GpuType("T4", 14.6, 14.6, 7.5),
        GpuType("L4", 22.0, 22.0, 8.9),
        GpuType("A10G", 22.0, 22.0, 8.6),
        GpuType("L40S", 44.4, 44.4, 8.9),
        GpuType("A100", 39.4, 79.2, 8.0),
        GpuType("H100", 79.2, 93.1, 9.0),
        GpuType("H200", 139.8, 139.8, 9.0),
    )
}


def suggest_gpu(name: str) -> str:
    """The nearest spelling would be another GPU: an A10G for an A100-80GB, or an H200 for a B200."""
    named = [word for word in re.split(r"[^A-Z0-9]+", name) if word in GPU_TYPES]
    meant = ", ".join(named) or next((each for each in GPU_TYPES if name and each.startswith(name)), None)
    if len(named) > 1:
        return f"A config takes several as a list: [{meant}]."
    return f"Did you mean '{meant}'?" if meant else f"Choose from: {', '.join(GPU_TYPES)}."
