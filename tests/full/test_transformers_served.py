import pytest

from tests.support.real_models import SMOL
from tests.support.served_contract import ServedContract, two_replicas
from tests.support.server import forebay_up


@pytest.fixture(scope="module")
def server():
    model = {"model": SMOL, "engine": "transformers", "transformers": {"threads": 1}}
    with forebay_up(two_replicas(model)) as server:
        yield server


class TestServedTransformers(ServedContract):
    pass
