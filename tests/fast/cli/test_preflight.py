"""What `forebay up` finds wrong with a machine, and what it says while it waits."""

import json
import shutil

import pytest

from serve_app.cli.up.preflight import prepare
from serve_app.cluster.launch.connections import connection_limits
from serve_app.cluster.launch.ports import reserve_port
from serve_app.cluster.launch.progress import failure_of, waiting_for
from serve_app.config.file import document_of, parse_config
from serve_app.core.errors import ConfigError, StartFailed


def start(**model):
    prepare(parse_config(document_of(model, {})), {"host": "127.0.0.1", "port": reserve_port()})


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (None, "no NVIDIA driver. Install one"),
        ("echo 'Failed to initialize NVML: version mismatch'; exit 18", "version mismatch.*reboot"),
        ("echo 'Tesla T4'", "needs 2 GPUs, and this machine has 1"),
    ],
)
def test_a_missing_gpu_is_explained(monkeypatch, tmp_path, script, message):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if script:
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
    with pytest.raises(StartFailed, match=message):
        start(model="m", gpus_per_replica=2)


def test_weights_that_cannot_fit_in_memory_are_refused(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"dtype": "bfloat16"}))
    with (tmp_path / "model.safetensors").open("wb") as sparse:
        sparse.truncate(2**42)
    with pytest.raises(StartFailed, match=r"Out of memory.* 8192\.0 GiB in float32.*smaller model"):
        start(model=str(tmp_path), engine="transformers")


def test_a_missing_template_is_named_before_any_download():
    with pytest.raises(StartFailed, match=r"existing file: examples/none\.jinja"):
        start(model="org/model", engine="transformers", chat_template="examples/none.jinja")


def test_a_full_disk_is_named(monkeypatch):
    full = shutil.disk_usage("/tmp")._replace(free=0)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: full)
    with pytest.raises(StartFailed, match="/tmp is full"):
        start(model="m", engine="simulated")


@pytest.mark.parametrize(("value", "message"), [("many", "whole number"), (str(2**62), "ulimit")])
def test_a_cap_on_connections_must_be_possible(monkeypatch, value, message):
    monkeypatch.setenv("FOREBAY_MAX_CONNECTIONS", value)
    with pytest.raises(ConfigError, match=message):
        connection_limits()


def test_a_slow_start_quotes_the_replicas_log(tmp_path):
    (tmp_path / "worker-a-b-7.out").write_text(":actor_name:x\n\x1b[32mCapturing graphs\x1b[0m\n\n")
    deployments = {
        "Gateway": {"replicas": [{"state": "RUNNING", "pid": 6}]},
        "Host-1xGPU": {"replicas": [{"state": "RUNNING", "pid": 7, "replica_id": "h"}]},
    }
    assert waiting_for({"deployments": deployments}, {"org/model": "h"}, tmp_path) == (
        "a replica of org/model to load and warm up (its log says: Capturing graphs)"
    )


def test_a_failure_that_only_ray_saw_loses_its_traceback(tmp_path):
    failed = {"name": "Gateway", "status": "DEPLOY_FAILED", "message": "Traceback:\n  File x\nKeyError: 1\n"}
    message = failure_of({"status": "DEPLOY_FAILED", "deployments": {"Gateway": failed}}, tmp_path)
    assert message.startswith("Could not start the gateway: KeyError: 1\n")


def test_a_host_that_is_killed_while_it_starts_points_at_memory(tmp_path):
    failed = {"name": "Host-1xGPU", "status": "DEPLOY_FAILED", "message": "Error:\nActorDiedError()"}
    message = failure_of({"status": "DEPLOY_FAILED", "deployments": {"Host-1xGPU": failed}}, tmp_path)
    assert "Host-1xGPU died" in message and "lack of memory" in message
