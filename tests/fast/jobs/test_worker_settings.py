"""What `forebay runpod-worker` makes of its environment."""

import socket

import pytest

from serve_app.cli.runpod_settings import worker_settings
from serve_app.cli.runpod_worker import lasting_problem
from serve_app.core.errors import ConfigError
from tests.support.local import simulated_service
from tests.support.programs import ROOT


@pytest.fixture(autouse=True)
def programs(tmp_path, monkeypatch):
    """The only folder on PATH, so that the machine's own GPUs make no difference."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    # "org/model" is then a folder, so that no hub is asked. A test that asks one anyway fails.
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *_, **__: pytest.fail(f"It called {host}."))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "org/model").mkdir(parents=True)
    (tmp_path / "org/model/config.json").write_text("{}")
    return tmp_path


def test_the_variables_reach_vllm(programs):
    (programs / "nvidia-smi").write_text("#!/bin/sh\necho 'NVIDIA L4'\necho 'NVIDIA L4'\n")
    (programs / "nvidia-smi").chmod(0o755)
    variables = {
        "MODEL_NAME": "org/model",
        "TOKENIZER": "org/tokenizer",
        "QUANTIZATION": "AWQ",
        "NUM_GPU_SHARD": "2",
        "GPU_MEMORY_UTILIZATION": "0.8\r",
        "MAX_CONCURRENCY": "300",
        "DEFAULT_BATCH_SIZE": "5",
    }
    worker = worker_settings(variables)
    (model,) = worker.settings.models

    assert (model.engine, model.model, model.tokenizer, model.gpus) == (
        "vllm",
        "org/model",
        "org/tokenizer",
        2,
    )
    assert model.vllm == {"quantization": "awq", "gpu_memory_utilization": 0.8}
    assert (worker.max_concurrency, worker.batch_size) == (300, 5)


def test_empty_variables_mean_the_defaults():
    variables = {"MODEL_NAME": "org/model", "QUANTIZATION": "None", "MAX_CONCURRENCY": ""}
    worker = worker_settings(variables)

    assert (worker.settings.models[0].engine, worker.max_concurrency, worker.batch_size) == (
        "transformers",
        100,
        10,
    )


def test_a_config_gives_its_model_and_one_replica():
    worker = worker_settings({}, ROOT / "configs" / "sim-fixed.yaml")

    assert (worker.settings.models[0].slots, worker.live.scaling_of("sim").min_replicas) == (256, 1)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("MODEL_NAME", ""),
        ("MAX_CONCURRENCY", "many"),
        ("GPU_MEMORY_UTILIZATION", "95"),
        ("QUANTIZATION", "awq"),
    ],
)
def test_a_variable_that_cannot_work_is_named(name, value):
    with pytest.raises(ConfigError, match=name):
        worker_settings({"MODEL_NAME": "org/model", name: value})


async def test_the_worker_notices_a_dead_engine():
    async with simulated_service() as service:
        await service.backend.engines["local-1"].close()

        assert await lasting_problem(service, every_s=0.01) == "sim"
