"""Which GPUs `forebay up` gives to a config."""

import json
import os

import pytest

from serve_app.cli.up import gpus
from serve_app.cli.up.machine import Gpus
from serve_app.cluster.launch.flags import Flags
from serve_app.config.file import document_of, parse_config
from serve_app.core.errors import StartFailed
from tests.support.architectures import QWEN3_8B, decoder

SMALL = decoder("llama", 30, 576, 9, 3, 1536, 49152, 8192)


@pytest.fixture
def machine(monkeypatch):
    """Stands in for the driver, and for a CUDA build of torch."""
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(gpus, "version", lambda _: "2.13.0")

    def with_l4s(count):
        monkeypatch.setattr(gpus, "nvidia_gpus", lambda: Gpus(["NVIDIA L4"] * count, "there is no driver"))
        monkeypatch.setattr(gpus, "gpu_bytes", lambda: 22 * 2**30 if count else None)

    return with_l4s


@pytest.fixture
def config_of(tmp_path):
    def make(*models, least=1, shape=SMALL):
        (tmp_path / "config.json").write_text(json.dumps(shape))
        entries = [{"model": str(tmp_path), "name": f"m{n}", **model} for n, model in enumerate(models)]
        document = document_of({}, {"scaling": {each["name"]: {"min_replicas": least} for each in entries}})
        document["applications"][0]["args"]["models"] = entries
        return parse_config(document)

    return make


def given(config, limit=None):
    config = Flags("/home", False, gpus.given_gpus(config, limit)).given_to(config)
    return [model.gpus for model in config.settings.models], gpus.check_gpus(config, limit).get("num_gpus")


def test_engines_that_need_no_gpu_get_logical_ones(machine, config_of):
    machine(0)
    models = (
        {"engine": "simulated"},
        {"engine": "transformers"},
        {"engine": "simulated", "gpus_per_replica": 0},
    )

    assert given(config_of(*models, least=0), 1) == ([1, 1, 0], 1)
    assert given(config_of(*models)) == ([0, 0, 0], None)


def test_replicas_that_are_always_awake_must_fit_by_their_shares(machine, config_of):
    machine(4)
    half = {"engine": "simulated", "simulated": {"gpu_share": 0.5}}

    assert given(config_of({}, {}, {}), 1) == ([1, 1, 1], 1)
    with pytest.raises(StartFailed, match=r"needs 1\.5 GPUs, and --gpus gives 1"):
        given(config_of(half, half, half), 1)
    with pytest.raises(StartFailed, match="needs 3 GPUs, and --gpus gives 2"):
        given(config_of(*[{"engine": "simulated", "simulated": {"gpu_share": 0.6}}] * 3), 2)
    with pytest.raises(StartFailed, match="--gpus is 5, and this machine has 4"):
        given(config_of({}), 5)


def test_transformers_takes_a_gpu_only_if_it_is_spare_and_the_model_fits(machine, config_of):
    machine(1)
    light = {"engine": "transformers"}

    assert given(config_of(light)) == ([1], None)
    assert given(config_of(light, {})) == ([0, 1], None)
    assert given(config_of(light, least=2)) == ([0], None)
    assert given(config_of(light, shape=QWEN3_8B)) == ([0], None)
