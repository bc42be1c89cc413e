"""The Helm chart, rendered by Helm and sent to a real API server."""

import base64
import json
import re
import subprocess
import sys

import pytest
import yaml

from deploy.generate import rendered
from deploy.manifests import CHART
from serve_app.cli.plan.kuberay import chart_values, ray_service
from serve_app.cluster.serve_schema import check_serve_keys
from serve_app.config.file import parse_config
from serve_app.config.gpus import GPU_TYPES
from serve_app.config.keys import Sources, parse_keys
from serve_app.controller.release import DRAIN_TIMEOUT_S
from tests.support.architectures import QWEN3_32B, model_folder
from tests.support.kubernetes import api_server, assert_accepted, pod_templates, service_in, with_config_read
from tests.support.programs import ROOT, need
from tests.support.server import load_config


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("kubernetes")) as run:
        yield run


def helm(values):
    command = [need("helm"), "template", "forebay", CHART, "--values", "-"]
    return subprocess.run(command, input=json.dumps(values), text=True, capture_output=True)


def template(**values):
    result = helm(values)
    assert result.returncode == 0, result.stderr
    return result.stdout


def groups_in(text):
    return {
        each["groupName"]: each for each in service_in(text)["spec"]["rayClusterConfig"]["workerGroupSpecs"]
    }


def config_in(text):
    document = yaml.safe_load(service_in(text)["spec"]["serveConfigV2"])
    check_serve_keys(document)
    return parse_config(document)


def limits_of(group):
    return group["template"]["spec"]["containers"][0]["resources"]["limits"]


def test_the_chart_passes_lint():
    subprocess.run([need("helm"), "lint", "--strict", CHART], check=True)


def test_no_rendered_file_has_drifted_from_the_chart():
    need("helm")
    files = rendered()
    stale = [name for name, text in files.items() if (ROOT / name).read_text(encoding="utf-8") != text]

    assert stale == [], "Run `python -m deploy.generate`."


@pytest.mark.parametrize("redis", [False, True])
@pytest.mark.parametrize("gpu", GPU_TYPES)
def test_the_api_server_accepts_each_gpu_type(kubectl, gpu, redis):
    text = template(models=[{"model": "org/chat", "gpu": gpu}], redis={"enabled": redis})

    assert_accepted(kubectl, text)
    assert list(groups_in(text)) == ["gateway", gpu.lower()]
    assert config_in(text).settings.jobs.store == ("redis" if redis else "off")


def test_the_manuals_values_are_accepted(kubectl):
    for example in re.findall(
        r"```yaml\n(# values.yaml.*?)```", (ROOT / "docs/kubernetes.md").read_text(), re.S
    ):
        text = template(**yaml.safe_load(example))

        assert_accepted(kubectl, text)
        assert config_in(text).settings.models


def test_every_setting_of_a_pod_reaches_it(kubectl):
    pods = {
        "env": {"HF_HOME": "/models", "TOKEN": {"secretKeyRef": {"name": "cloud", "key": "token"}}},
        "labels": {"team": "ml"},
        "annotations": {"karpenter.sh/do-not-disrupt": "false"},
        "nodeSelector": {"pool": "general"},
        "serviceAccountName": "weights",
        "volumes": [{"name": "models", "persistentVolumeClaim": {"claimName": "models"}}],
        "volumeMounts": [{"name": "models", "mountPath": "/models"}],
    }
    text = template(
        pods=pods,
        workers={"nodeSelector": {"pool": "gpus"}},
        workerGroups={"gpu": {"resources": {"limits": {"memory": "40Gi"}}}},
        redis={"external": True},
        cache={"shared": True},
        image={"pullSecrets": ["registry"]},
        networkPolicy={"clientNamespaces": []},
    )

    assert_accepted(kubectl, text)
    templates = pod_templates(service_in(text))
    assert [pod["spec"]["nodeSelector"]["pool"] for pod in templates] == ["general", "general", "gpus"]
    assert limits_of(groups_in(text)["gpu"]) == {"memory": "40Gi", "nvidia.com/gpu": "1"}
    for pod in templates:
        variables = pod["spec"]["containers"][0]["env"]
        assert [each["value"] for each in variables if each["name"] == "HF_HOME"] == ["/models"]
        assert {"name": "RAY_worker_niceness", "value": "0"} in variables
        assert pods["annotations"].items() <= pod["metadata"]["annotations"].items()


def test_models_share_a_group_for_each_gpu_type_and_count(kubectl):
    models = [
        {"model": "a", "gpu": "L4", "min_replicas": 2, "max_replicas": 9},
        {"model": "b", "gpu": "H100", "vllm": {"tensor_parallel_size": 8}},
        {"model": "c", "name": "coder", "gpu": "l4", "min_replicas": 0, "first_token_s": 1.5},
        {"model": "d", "engine": "transformers", "task": "embed"},
        {"model": "e", "gpus_per_replica": 2},
        {"model": "f", "gpus_per_replica": 0},
    ]

    text = template(models=models, user_config={"limits": {"body_bytes": 100_000_000}})

    assert_accepted(kubectl, text)
    groups, config = groups_in(text), config_in(text)
    assert list(groups) == ["gateway", "l4", "h100-x8", "cpu", "gpu-x2"]
    for model, name in zip(
        config.settings.models, ["l4", "h100-x8", "l4", "cpu", "gpu-x2", "cpu"], strict=True
    ):
        assert int(limits_of(groups[name]).get("nvidia.com/gpu", 0)) == model.gpus
    assert (groups["l4"]["replicas"], limits_of(groups["l4"])["memory"]) == (2, "26Gi")
    assert (config.live.scaling["a"].max_replicas, config.live.scaling["coder"].first_token_s) == (9, 1.5)
    assert config.live.limits.body_bytes == 100_000_000


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"models": [{"model": "a", "context_length": 8}]}, "context_length"),
        ({"models": [{"model": "a", "min_replicas": -1}]}, "min_replicas"),
        ({"models": [{"model": "a", "gpu": "A10"}]}, "unknown GPU type 'A10'"),
        ({"models": []}, "models"),
        ({"user_config": {"limit": {}}}, "limit"),
        ({"workerGroups": {"l4": {"maxPods": 1}}}, "Choose from: gpu"),
        ({"workers": {"largerGpu": True}, "models": [{"model": "a", "gpu": "T4"}]}, "one size"),
        ({"args": {"jobs": {"store": "sqlite"}}}, "redis.enabled"),
        ({"redis": {"enabled": False, "external": True}}, "redis.external needs"),
        ({"gateways": {"min_replicas": 5}}, "above gateways.max_replicas"),
    ],
)
def test_a_mistake_is_refused_by_name(values, cause):
    result = helm(values)

    assert result.returncode != 0
    assert cause in result.stderr


def hashed_by_kuberay(text):
    """KubeRay starts a new cluster when this changes."""
    cluster = service_in(text)["spec"]["rayClusterConfig"]
    for pod in pod_templates({"spec": {"rayClusterConfig": cluster}}):
        pod["spec"].pop("tolerations", None)
    for group in cluster["workerGroupSpecs"]:
        del group["replicas"], group["minReplicas"], group["maxReplicas"]
    return cluster


def test_tolerations_and_a_groups_bound_start_a_new_cluster_and_models_do_not():
    before = hashed_by_kuberay(template())
    toleration = {"tolerations": [{"key": "dedicated", "operator": "Exists"}]}

    for values in (
        {"head": toleration},
        {"gateways": toleration},
        {"workers": toleration},
        {"workers": {"maxPods": 2}},
    ):
        assert hashed_by_kuberay(template(**values)) != before
    models = [{"model": "a", "min_replicas": 3}, {"model": "b"}]
    assert hashed_by_kuberay(template(models=models, gateways={"min_replicas": 3})) == before


def test_an_evicted_pod_serves_for_the_whole_wait_and_then_has_time_to_drain():
    for group in groups_in(template(pods={"drainWaitSeconds": 900})).values():
        pod = group["template"]["spec"]
        script = pod["containers"][0]["lifecycle"]["preStop"]["exec"]["command"][-1]
        deadline_s = int(re.search(r"--deadline-remaining-seconds (\d+)", script)[1])

        assert deadline_s - DRAIN_TIMEOUT_S == 900  # when Serve stops a gateway that has no replacement
        assert pod["terminationGracePeriodSeconds"] > deadline_s


@pytest.mark.parametrize("redis", [False, True])
def test_budgets_let_one_gateway_go_and_keep_a_head_that_cannot_come_back(redis):
    text = template(redis={"enabled": redis}, gateways={"min_replicas": 3})
    budgets = [each["spec"] for each in yaml.safe_load_all(text) if each["kind"] == "PodDisruptionBudget"]
    added = [{"ray.io/node-type": "head"}, {"ray.io/group": "gateway"}, {"ray.io/group": "gpu"}]  # by KubeRay
    pods = [
        pod["metadata"]["labels"] | more
        for pod, more in zip(pod_templates(service_in(text)), added, strict=True)
    ]

    kept = [
        [each["minAvailable"] for each in budgets if each["selector"]["matchLabels"].items() <= pod.items()]
        for pod in pods
    ]

    assert kept == [[0 if redis else 1], [2], []]


def test_an_install_makes_a_key_that_no_later_command_changes(kubectl):
    def secret_after(command):
        result = kubectl(command, program="helm")
        assert result.returncode == 0, result.stderr
        return json.loads(kubectl("get secret team -o json").stdout)["data"]

    secret = secret_after(f"install team {CHART}")

    keys = parse_keys(Sources("", "file", base64.b64decode(secret["api-keys"]).decode()), exposed=True)
    assert (list(keys.names.values()), keys.problems) == (["operator"], [])
    for command in (
        f"upgrade team {CHART} --set image.tag=v2",
        "rollback team 1",
        "uninstall team",
        f"install team {CHART}",
    ):
        assert secret_after(command) == secret


def test_plan_and_the_chart_make_the_same_ray_service():
    document = load_config("a100.yaml")
    (application,) = document["applications"]
    application["args"]["models"] += [{"model": name, "gpu": "H100", "gpus_per_replica": 4} for name in "ab"]
    application["args"]["models"] += [
        {"model": "c", "gpu": "H100", "vllm": {"tensor_parallel_size": 8, "pipeline-parallel-size": 2}},
        {"model": "d", "gpu": "H100", "gpus_per_replica": 3, "vllm": {"nnodes": 3}},
    ]
    application["deployments"][0]["user_config"]["scaling"]["b"] = {"min_replicas": 0}

    charted = service_in(template(**chart_values(document, 79.2), redis={"enabled": False}))

    assert with_config_read(ray_service(document, 79.2)) == with_config_read(charted)


def test_a_replica_across_nodes_gets_a_group_whose_pods_come_together(kubectl):
    model = {"model": "m", "gpu": "H100", "gpus_per_replica": 16}

    text = template(models=[model], workerGroups={"h100-x8-2nodes": {"maxPods": 5}})

    assert_accepted(kubectl, text)
    group = groups_in(text)["h100-x8-2nodes"]
    assert (group["numOfHosts"], group["replicas"], group["maxReplicas"]) == (2, 1, 2)
    assert limits_of(group)["nvidia.com/gpu"] == group["rayStartParams"]["num-gpus"] == "8"


def test_the_chart_takes_the_values_that_plan_writes(kubectl, tmp_path):
    flags = [model_folder(tmp_path, QWEN3_32B), "--gpu", "A100", "--memory-gib", "80", "--helm"]
    values = subprocess.check_output([sys.executable, "-m", "serve_app", "plan", *flags])

    text = template(**yaml.safe_load(values))

    assert_accepted(kubectl, text)
    assert "A100-SXM4-80GB" in text and "40GB" not in text
