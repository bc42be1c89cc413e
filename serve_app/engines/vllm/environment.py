"""The variables that vLLM's processes start with. A user's own value is always kept."""

import os
import shutil
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path

import psutil

USER_CHOSE_START_METHOD = "VLLM_WORKER_MULTIPROC_METHOD" in os.environ  # before it is given a default
_USERS_VARIABLES = frozenset(os.environ)


def set_environment() -> None:
    """Call it before vLLM is imported."""
    # Kernels are built with `ninja`, which is installed beside this Python, activated or not.
    folders = [*os.get_exec_path(), sysconfig.get_path("scripts")]
    os.environ["PATH"] = os.pathsep.join(dict.fromkeys(folders))
    defaults = {
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # a fork would copy this process's threads and locks
        "VLLM_HOST_IP": "127.0.0.1",  # these ports take no secret
    }
    if sys.platform == "linux":
        defaults["GLOO_SOCKET_IFNAME"] = "lo"
    if not has_nvcc():
        # vLLM picks these without asking whether their kernels can be built.
        defaults["VLLM_USE_DEEP_GEMM"] = "0"
    if not can_run_flashinfer():
        defaults["VLLM_USE_FLASHINFER_SAMPLER"] = "0"
    for name, value in defaults.items():
        os.environ.setdefault(name, value)


def listen_on(address: str) -> None:
    """For a replica across nodes, in place of loopback."""
    interfaces = psutil.net_if_addrs()
    name = next((name for name in interfaces if any(it.address == address for it in interfaces[name])), None)
    for variable, value in {"VLLM_HOST_IP": address, "GLOO_SOCKET_IFNAME": name}.items():
        if variable not in _USERS_VARIABLES:
            os.environ.pop(variable, None)
            os.environ.update({variable: value} if value else {})


def has_nvcc() -> bool:
    """Looks where DeepGEMM and FlashInfer do."""
    if home := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        return bool(shutil.which(Path(home, "bin", "nvcc")))
    return bool(shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc"))


def can_run_flashinfer() -> bool:
    """Its kernels are built on first use, unless `vllm download-kernels` has fetched them."""
    return has_nvcc() or find_spec("flashinfer_jit_cache") is not None
