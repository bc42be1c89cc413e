"""The overlays, against a real API server that knows KubeRay's schema. No operator or pod runs."""

import os
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
import yaml
from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
from ray.serve.schema import ServeDeploySchema

from deploy.manifests import GPU_TYPES
from serve_app.cli.check import check
from serve_app.cli.plan.kuberay import ray_service
from serve_app.config.file import parse_config
from serve_app.controller.release import DRAIN_TIMEOUT_S, Build, Release
from serve_app.protocol.hosts import SPOT, SPOT_LABEL
from tests.support.architectures import QWEN3_32B, model_folder
from tests.support.kubernetes import api_server, assert_accepted, pod_templates, service_in, with_config_read
from tests.support.programs import ROOT, need
from tests.support.server import load_config

KUBERAY = ROOT / "deploy/kuberay"
OVERLAYS = [*GPU_TYPES, *(f"with-redis/{gpu}" for gpu in GPU_TYPES)]


@cache
def rendered(folder):
    return subprocess.check_output([need("kubectl"), "kustomize", KUBERAY / folder], text=True)


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("kubernetes")) as run:
        yield run


@pytest.mark.parametrize("overlay", [*OVERLAYS, "spot"])
def test_the_api_server_accepts_the_overlay_and_its_pods(kubectl, overlay):
    assert_accepted(kubectl, rendered(overlay))


def test_the_api_server_names_a_misspelt_field(kubectl):
    result = kubectl("create --dry-run=server -f -", rendered("t4").replace("authOptions", "authOption"))

    assert result.returncode != 0
    assert "authOption" in result.stderr


def test_the_api_server_accepts_what_plan_writes(kubectl, tmp_path):
    flags = [model_folder(tmp_path, QWEN3_32B), "--gpu", "L40S", "--gpus-per-replica", "2", "--kuberay"]

    assert_accepted(
        kubectl, subprocess.check_output([sys.executable, "-m", "serve_app", "plan", *flags], text=True)
    )


def test_the_components_apply_to_an_overlay(kubectl, tmp_path):
    here = os.path.relpath(KUBERAY, tmp_path)
    components = [f"{here}/components/{name}" for name in ("shared-cache", "monitoring")]
    (tmp_path / "kustomization.yaml").write_text(
        yaml.safe_dump({"resources": [f"{here}/l4"], "components": components})
    )

    objects = list(yaml.safe_load_all(rendered(tmp_path)))

    assert {"PersistentVolumeClaim", "ServiceMonitor", "PrometheusRule"} <= {each["kind"] for each in objects}
    # The Prometheus Operator's schemas are not at hand.
    assert_accepted(
        kubectl, yaml.safe_dump_all(each for each in objects if "coreos" not in each["apiVersion"])
    )


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_the_embedded_config_is_valid_and_serves_the_gpu_types_model(overlay, tmp_path):
    text = service_in(rendered(overlay))["spec"]["serveConfigV2"]
    (tmp_path / "config.yaml").write_text(text)

    ServeDeploySchema.model_validate(yaml.safe_load(text))
    check(tmp_path / "config.yaml")

    embedded, source = (
        parse_config(yaml.safe_load(text)),
        parse_config(load_config(f"{Path(overlay).name}.yaml")),
    )
    assert (embedded.settings.models, embedded.live) == (source.settings.models, source.live)
    assert (embedded.settings.jobs.store == "redis") == ("FOREBAY_REDIS_URL" in rendered(overlay))


@pytest.mark.parametrize("gpu", GPU_TYPES)
def test_the_node_autoscaler_sees_one_group_for_replicas_and_one_for_gateways(gpu):
    spec = service_in(rendered(gpu))["spec"]
    config = parse_config(yaml.safe_load(spec["serveConfigV2"]))
    cluster = {"metadata": {"name": "forebay", "namespace": "default"}, "spec": spec["rayClusterConfig"]}
    groups = _derive_autoscaling_config_from_ray_cr(cluster)["available_node_types"]

    def offering(*resources):
        return [name for name, group in groups.items() if all(map(group["resources"].get, resources))]

    (model,) = config.settings.models
    assert offering("GPU") == offering(f"accelerator_type:{model.gpu}") == [gpu]
    assert groups[gpu]["resources"]["GPU"] == model.gpus
    assert groups[gpu]["max_workers"] >= config.live.scaling_of(model.name).max_replicas
    assert offering(*config.application["deployments"][0]["ray_actor_options"]["resources"]) == ["gateway"]
    assert groups["gateway"]["max_workers"] >= 2 * config.gateways  # an update starts the new ones first


def test_each_kind_of_host_of_the_spot_example_has_one_group_whose_pods_land_on_such_nodes():
    spec = service_in(rendered("spot"))["spec"]
    release = Release(yaml.safe_load(spec["serveConfigV2"])["applications"][0])
    cluster = {"metadata": {"name": "forebay", "namespace": "default"}, "spec": spec["rayClusterConfig"]}
    types = _derive_autoscaling_config_from_ray_cr(cluster)["available_node_types"]
    groups = {each["groupName"]: each for each in spec["rayClusterConfig"]["workerGroupSpecs"]}

    found = []
    for host in Build.of(release, release.settings.models, {}, None, 0).environments:
        (name,) = [
            name
            for name, each in types.items()
            if f"accelerator_type:{host.gpu}" in each["resources"]
            and (each["labels"].get(SPOT_LABEL) == SPOT) == host.spot
        ]
        found.append((name, groups[name]["replicas"]))
        pod = groups[name]["template"]
        terms = pod["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
        for term in terms["nodeSelectorTerms"]:
            assert {it["operator"] for it in term["matchExpressions"][1:]} == {"In" if host.spot else "NotIn"}
        hook = pod["spec"]["containers"][0]["lifecycle"]["preStop"]["exec"]["command"][-1]
        assert ("--deadline-remaining-seconds 10 " in hook) == host.spot
        assert ("karpenter.sh/do-not-disrupt" in pod["metadata"]["annotations"]) != host.spot

    assert found == [("l4-spot", 1), ("t4-spot", 0), ("l4", 1), ("t4", 0)]
    for group in (spec["rayClusterConfig"]["headGroupSpec"], groups["gateway"]):
        affinity = group["template"]["spec"]["affinity"]["nodeAffinity"]
        (term,) = affinity["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"]
        assert {it["operator"] for it in term["matchExpressions"]} == {"NotIn"}


@pytest.mark.parametrize("gpu", GPU_TYPES)
def test_plan_and_the_overlay_make_the_same_ray_service(gpu):
    planned = ray_service(load_config(f"{gpu}.yaml"))

    assert with_config_read(service_in(rendered(gpu))) == with_config_read(planned)


def test_raising_max_replicas_needs_no_change_that_kuberay_would_ignore():
    config = load_config("l4.yaml")
    live = ray_service(config)["spec"]["rayClusterConfig"]
    (bounds,) = config["applications"][0]["deployments"][0]["user_config"]["scaling"].values()
    bounds["max_replicas"] = 200

    assert ray_service(config)["spec"]["rayClusterConfig"] == live
    assert all(group["maxReplicas"] >= 2 * 200 for group in live["workerGroupSpecs"])


def test_the_head_service_and_the_network_policies_find_their_pods():
    objects = list(yaml.safe_load_all(rendered("with-redis/l4")))
    policies = {each["metadata"]["name"]: each["spec"] for each in objects if each["kind"] == "NetworkPolicy"}
    pods = [pod["metadata"]["labels"] for pod in pod_templates(service_in(rendered("with-redis/l4")))]
    peers = [policies[name]["ingress"][0]["from"][0] for name in policies]

    # KubeRay gives the head these labels unless the template does, and selects it by its own values.
    assert not pods[0].keys() & {
        "app.kubernetes.io/name",
        "app.kubernetes.io/created-by",
        "ray.io/identifier",
    }
    for selecting in (policies["forebay"], *peers):
        assert all(selecting["podSelector"]["matchLabels"].items() <= labels.items() for labels in pods)


def test_stored_work_and_rays_head_each_have_a_redis_of_their_own():
    objects = list(yaml.safe_load_all(rendered("with-redis/l4")))
    cluster = service_in(rendered("with-redis/l4"))["spec"]["rayClusterConfig"]
    variables = cluster["workerGroupSpecs"][0]["template"]["spec"]["containers"][0]["env"]
    [url] = [each["value"] for each in variables if each["name"] == "FOREBAY_REDIS_URL"]
    hosts = {
        url.rpartition("@")[2].split(":")[0],
        cluster["gcsFaultToleranceOptions"]["redisAddress"].split(":")[0],
    }

    assert len(hosts) == 2
    for kind in ("StatefulSet", "Service", "NetworkPolicy"):
        assert hosts <= {each["metadata"]["name"] for each in objects if each["kind"] == kind}


def test_the_manuals_docker_run_keeps_the_store_on_a_volume():
    [state] = re.findall(r"FOREBAY_STATE_DIR=(\S+)", (ROOT / "deploy/Dockerfile").read_text())
    [volume] = re.findall(r"docker run .* -v [\w-]+:(\S+)", (ROOT / "docs/kubernetes.md").read_text())

    assert Path(state).is_relative_to(volume)


def test_grace_periods_outlast_a_gateways_drain():
    service = service_in(rendered("t4"))
    periods = [pod["spec"]["terminationGracePeriodSeconds"] for pod in pod_templates(service)]

    assert min(*periods, service["spec"]["rayClusterDeletionDelaySeconds"]) > DRAIN_TIMEOUT_S


def test_the_manuals_kustomization_sets_the_image_of_every_pod(tmp_path):
    example = (ROOT / "docs/kubernetes.md").read_text().split("```yaml\n")[-1].split("```")[0]
    (tmp_path / "kustomization.yaml").write_text(example.replace("..", os.path.relpath(KUBERAY, tmp_path)))

    pods = pod_templates(service_in(rendered(tmp_path)))

    assert {pod["spec"]["containers"][0]["image"].split(":")[0] for pod in pods} == {
        "registry.example.com/forebay"
    }
    assert "forebay.example.com" not in rendered(tmp_path)
