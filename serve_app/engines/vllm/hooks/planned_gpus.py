"""A vLLM platform for GPUs that this machine does not have, so that vLLM can judge settings for them.

vLLM's CUDA platform needs a driver, and its CPU platform has rules of its own.
"""

from typing import Any

from serve_app.config.gpus import GpuType


def stand_in_for_gpus(count: int, gpu: GpuType) -> None:
    """Call this before anything else imports vLLM. Raises if vLLM does not take the stand-in."""
    import torch
    import vllm.platforms
    from vllm.platforms.interface import DeviceCapability, Platform, PlatformEnum

    class PlannedGpus(Platform):  # type: ignore[misc]
        _enum = PlatformEnum.OOT
        device_name = device_type = "cuda"
        supported_dtypes = [torch.bfloat16] * gpu.has_bfloat16 + [torch.float16, torch.float32]

        @classmethod
        def get_device_capability(cls, device_id: int = 0) -> Any:
            return DeviceCapability(*divmod(round(gpu.capability * 10), 10))

        @classmethod
        def get_device_name(cls, device_id: int = 0) -> str:
            return gpu.name

        @classmethod
        def get_device_total_memory(cls, device_id: int = 0) -> int:
            return int(gpu.largest_gib * 2**30)

        @classmethod
        def device_count(cls) -> int:
            return count

        @classmethod
        def import_kernels(cls) -> None:
            """None will run, and loading those of vLLM's CPU build kills a process without AVX-512."""

    vllm.platforms.current_platform = PlannedGpus()
    from vllm.engine import arg_utils

    if not isinstance(arg_utils.current_platform, PlannedGpus):
        raise LookupError("This vLLM chose its platform before it could be given the planned GPUs.")
