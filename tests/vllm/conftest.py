import os

import pytest

from tests.support.real_models import ON_GPU
from tests.support.tiny_model import save_tiny_model

# vLLM reads these when it is imported.
os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
if not ON_GPU:
    os.environ["VLLM_TARGET_DEVICE"] = "cpu"
    # By default every replica pins its threads to the same cores.
    os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, (os.cpu_count() or 1) // 2)))
    # The model then runs in the engine core's process, as on one GPU, which saves a third of each start.
    # Tests of a worker in a process of its own, as on several GPUs, ask for it with the `mp` executor.
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"

# `make suite-gpu-path` runs that folder, on a vLLM of its own.
collect_ignore = [] if ON_GPU or os.environ.get("TRITON_INTERPRET") else ["gpu_path"]


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny"))
