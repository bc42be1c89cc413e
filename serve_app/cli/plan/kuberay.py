"""From a one-model Serve config to a RayService. The overlays in `deploy/` are made the same way."""

import copy
import json
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

import yaml

from serve_app.cli.plan.proposal import scaling_keys
from serve_app.cli.plan.report import as_yaml
from serve_app.config.gpus import GPU_TYPES
from serve_app.config.live import LiveSettings
from serve_app.config.model import ModelSettings

_GPU_GROUP = "/spec/rayClusterConfig/workerGroupSpecs/1"


@dataclass(frozen=True)
class _Node:
    """What a pod takes for each GPU, and the GPU type's names in the usual node labels."""

    cpus: int
    memory_gib: int
    nvidia: tuple[str, ...]
    gke: tuple[str, ...] = ()
    larger: str = ""  # what marks the names of the type's larger size


_NODES = {
    "T4": _Node(3, 12, ("Tesla-T4",), ("nvidia-tesla-t4",)),
    "L4": _Node(3, 12, ("NVIDIA-L4",), ("nvidia-l4",)),
    "A10G": _Node(3, 12, ("NVIDIA-A10G",)),
    "L40S": _Node(3, 24, ("NVIDIA-L40S",)),
    "A100": _Node(
        8,
        48,
        ("NVIDIA-A100-SXM4-40GB", "NVIDIA-A100-PCIE-40GB", "NVIDIA-A100-SXM4-80GB", "NVIDIA-A100-80GB-PCIe"),
        ("nvidia-tesla-a100", "nvidia-a100-80gb"),
        larger="80",
    ),
    "H100": _Node(
        8,
        64,
        ("NVIDIA-H100-80GB-HBM3", "NVIDIA-H100-PCIe", "NVIDIA-H100-NVL"),
        ("nvidia-h100-80gb", "nvidia-h100-mega-80gb"),
        larger="NVL",
    ),
    "H200": _Node(8, 96, ("NVIDIA-H200", "NVIDIA-H200-NVL"), ("nvidia-h200-141gb",)),
}


def template() -> str:
    return files("serve_app.cli.plan").joinpath("rayservice.yaml").read_text(encoding="utf-8")


def ray_service(document: dict[str, Any], memory_gib: float = 0) -> dict[str, Any]:
    # Through JSON, so that a change to one place does not reach its YAML aliases.
    service: dict[str, Any] = json.loads(json.dumps(yaml.safe_load(template())))
    for path, value in gpu_fields(document, memory_gib).items():
        *parents, last = path.split("/")[1:]
        place: Any = service
        for key in parents:
            place = place[int(key) if isinstance(place, list) else key]
        place[last] = value
    return service


def gpu_fields(document: dict[str, Any], memory_gib: float = 0) -> dict[str, Any]:
    """What the template leaves open, by JSON pointer. `memory_gib` is the least that a GPU may have."""
    (application,) = document["applications"]
    (model,) = map(ModelSettings.model_validate, application["args"]["models"])
    scaling = LiveSettings.model_validate(application["deployments"][0]["user_config"]).scaling_of(model.name)
    gpu = str(model.gpu)
    node = _NODES[gpu]
    limits = {"memory": f"{node.memory_gib * model.gpus}Gi", "nvidia.com/gpu": str(model.gpus)}
    return {
        "/spec/serveConfigV2": serve_config(document, job_store="off"),
        f"{_GPU_GROUP}/groupName": gpu.lower(),
        f"{_GPU_GROUP}/replicas": scaling.min_replicas,
        # The node autoscaler cannot see the GPU type of a pod that does not exist yet.
        f"{_GPU_GROUP}/labels": {"ray.io/accelerator-type": gpu},
        f"{_GPU_GROUP}/rayStartParams": {
            "num-cpus": str(node.cpus * model.gpus),
            "num-gpus": str(model.gpus),
            "resources": json.dumps(json.dumps({f"accelerator_type:{gpu}": 1})),
        },
        f"{_GPU_GROUP}/template/spec/affinity": _affinity(gpu, memory_gib),
        f"{_GPU_GROUP}/template/spec/containers/0/resources": {
            "requests": {"cpu": str(node.cpus * model.gpus), **limits},
            "limits": limits,
        },
    }


def serve_config(document: dict[str, Any], *, job_store: str) -> str:
    """The config as a cluster needs it: open to the pod network, with gateways on their own pods."""
    document = copy.deepcopy(document)
    document["http_options"] = {"host": "0.0.0.0", "port": 8000}
    (application,) = document["applications"]
    jobs = application["args"]["jobs"] = {**(application["args"].get("jobs") or {}), "store": job_store}
    if job_store == "redis":  # with a name, stored work follows an upgrade that also replaces every model
        jobs.setdefault("deployment", application.get("name", "forebay"))
    gateway = application["deployments"][0]
    bounds = gateway.get("autoscaling_config", {})
    # With two, a gateway's restart refuses no request.
    gateway.update(scaling_keys(max(bounds.get("min_replicas", 0), 2), max(bounds.get("max_replicas", 0), 4)))
    gateway["ray_actor_options"] = {"num_cpus": 0, "resources": {"gateway": 1}}
    return as_yaml(document)


def _affinity(gpu: str, memory_gib: float) -> dict[str, Any]:
    names = {
        "nvidia.com/gpu.product": _NODES[gpu].nvidia,
        "cloud.google.com/gke-accelerator": _NODES[gpu].gke,
        "karpenter.k8s.aws/instance-gpu-name": (gpu.lower(),),
    }
    if memory_gib > GPU_TYPES[gpu].memory_gib:
        mark = _NODES[gpu].larger
        names = {label: tuple(name for name in values if mark in name) for label, values in names.items()}
    # Any one term is enough.
    terms = [
        {"matchExpressions": [{"key": label, "operator": "In", "values": list(values)}]}
        for label, values in names.items()
        if values
    ]
    return {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}
