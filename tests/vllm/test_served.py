import pytest

from tests.support.real_models import ON_GPU, vllm_model
from tests.support.served_contract import ServedContract, two_replicas
from tests.support.server import forebay_up


@pytest.fixture(scope="module")
def server():
    if ON_GPU:
        import torch

        if torch.cuda.device_count() < 2:
            pytest.skip("two replicas need two GPUs")
    with forebay_up(two_replicas(vllm_model(context_tokens=1024))) as server:
        yield server


@pytest.mark.timeout(1200)
class TestServedVllm(ServedContract):
    pass
