"""Upgrades in place, on a cluster made with plain `ray start`. The tests follow one another."""

import io
import shutil
import subprocess
import tarfile
from contextlib import suppress

import psutil
import pytest

from tests.support.programs import ROOT
from tests.support.rollouts import pids, traffic
from tests.support.server import gateway_of, gone, load_config, wait_for
from tests.support.stock_ray import stock_ray

EARLIER_RELEASE = "decea44"


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    return tmp_path_factory.mktemp("site")


@pytest.fixture(scope="module")
def cluster(installed):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(installed))
        patch.chdir(installed)
        with stock_ray("--num-gpus=2") as cluster:
            yield cluster


def config(timeout_s, replicas=1):
    """A change to `args` has Serve build the application again."""
    config = load_config("sim.yaml")
    config["applications"][0]["args"]["rollout_timeout_s"] = timeout_s
    gateway_of(config)["user_config"]["scaling"]["sim"] = {"min_replicas": replicas, "max_replicas": replicas}
    return config


def install_this_code(installed):
    shutil.rmtree(installed / "serve_app", ignore_errors=True)
    shutil.copytree(ROOT / "serve_app", installed / "serve_app")


def controllers():
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            found += [process.pid] * "".join(process.cmdline()).startswith("ray::ControllerActor")
    return found


def upgrade(cluster, timeout_s):
    """No request fails, and no process of the earlier code is left."""
    (controller,), gateways = controllers(), cluster.status()["gateway_pids"]
    earlier = [controller, *gateways, *pids(cluster)["sim"]]
    with traffic(cluster, "sim", max_tokens=5):
        cluster.deploy(config(timeout_s))
        wait_for(lambda: all(map(gone, earlier)))
    assert len(controllers()) == 1
    wait_for(lambda: "rollout_finished" in [event["kind"] for event in cluster.status()["events"]], 30)


def test_an_upgrade_from_an_earlier_release_leaves_none_of_its_processes(cluster, installed):
    archive = subprocess.run(["git", "archive", EARLIER_RELEASE, "serve_app"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout does not have the commit {EARLIER_RELEASE}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(installed)
    cluster.deploy(config(1000))
    wait_for(lambda: cluster.healthy() and cluster.replicas())
    assert "lost_hooks" not in cluster.status()
    with traffic(cluster, "sim", max_tokens=5):  # the first request imports modules that may soon be gone
        wait_for(lambda: cluster.metric("forebay_generated_tokens_total"))
    install_this_code(installed)
    upgrade(cluster, 1001)
    assert "lost_hooks" in cluster.status()


def test_a_change_to_a_file_that_is_not_python_is_an_upgrade_too_and_the_fleet_still_scales(
    cluster, installed
):
    if not (installed / "serve_app").exists():
        install_this_code(installed)
        cluster.deploy(config(1001))
    wait_for(lambda: cluster.healthy() and cluster.replicas())
    with next((installed / "serve_app").rglob("families.yaml")).open("a") as families:
        families.write("# A later release.\n")
    upgrade(cluster, 1002)
    cluster.deploy(config(1002, replicas=2))
    wait_for(lambda: len(cluster.replicas()) == 2)
