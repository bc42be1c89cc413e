"""From a Serve config to the Helm chart's values, or to the RayService that the chart makes of them.

`rayservice.yaml` is rendered from the chart, so this needs no Helm and says nothing of its own about pods.
"""

import copy
import json
from importlib.resources import files
from typing import Any

import yaml

from serve_app.cli.plan.report import as_yaml
from serve_app.config.file import parse_config
from serve_app.config.gpus import GPU_TYPES


def chart_values(document: dict[str, Any], memory_gib: float = 0) -> dict[str, Any]:
    """`memory_gib` is the least that a GPU may have."""
    (application,) = document["applications"]
    gateway, args = application["deployments"][0], dict(application["args"])
    bounds = gateway.get("autoscaling_config", {})
    values = {
        "models": args.pop("models"),
        "args": args,
        "user_config": gateway.get("user_config"),
        "gateways": {
            "min_replicas": max(bounds.get("min_replicas", 0), 2),
            "max_replicas": max(bounds.get("max_replicas", 0), 4),
        },
        "workerGroups": {
            _group_name(gpu, gpus, nodes): {"largerGpu": True}
            for gpu, gpus, nodes in _floors(document)
            if memory_gib > GPU_TYPES[gpu].memory_gib
        },
    }
    return {key: value for key, value in values.items() if value}


def ray_service(document: dict[str, Any], memory_gib: float = 0) -> dict[str, Any]:
    text = files("serve_app.cli.plan").joinpath("rayservice.yaml").read_text(encoding="utf-8")
    # Through JSON, so that a change to one place does not reach its YAML aliases.
    chart = json.loads(json.dumps(yaml.safe_load(text)))
    service: dict[str, Any] = chart["service"]
    spec, values = service["spec"], chart_values(document, memory_gib)
    spec["serveConfigV2"] = _serve_config(yaml.safe_load(spec["serveConfigV2"]), values)
    groups = spec["rayClusterConfig"]["workerGroupSpecs"]
    of_one_gpu = {group["groupName"]: group for group in groups}
    del groups[1:]
    for (gpu, gpus, nodes), floors in _floors(document).items():
        group = copy.deepcopy(of_one_gpu[gpu.lower()])
        group.update(groupName=_group_name(gpu, gpus, nodes), replicas=max(floors))
        if nodes > 1:
            group.update(numOfHosts=nodes, maxReplicas=group["maxReplicas"] // nodes)
        pod = group["template"]["spec"]
        if group["groupName"] in values.get("workerGroups", ()):
            pod["affinity"] = chart["larger_affinity"][gpu]
        for amounts in (group["rayStartParams"], *pod["containers"][0]["resources"].values()):
            if "memory" in amounts and len(floors) > 1 and 0 in floors:
                amounts["memory"] = chart["shared_memory"][gpu.lower()]
            for key in amounts.keys() - {"resources"}:
                number, unit, _ = amounts[key].partition("Gi")
                amounts[key] = f"{int(number) * gpus}{unit}"
        groups.append(group)
    return service


def _floors(document: dict[str, Any]) -> dict[tuple[str, int, int], list[int]]:
    """Each model's `min_replicas`, by its GPU type, its GPUs on a node, and its nodes."""
    config = parse_config(document)
    floors: dict[tuple[str, int, int], list[int]] = {}
    for model in config.settings.models:
        floors.setdefault((str(model.gpu_type), model.gpus // model.nodes, model.nodes), []).append(
            config.live.scaling_of(model.name).min_replicas
        )
    return floors


def _group_name(gpu: str, gpus: int, nodes: int) -> str:
    return gpu.lower() + (f"-x{gpus}" if gpus > 1 else "") + (f"-{nodes}nodes" if nodes > 1 else "")


def _serve_config(config: dict[str, Any], values: dict[str, Any]) -> str:
    (application,) = config["applications"]
    application["args"] |= {**values.get("args", {}), "models": values["models"]}
    (gateway,) = application["deployments"]
    gateway["autoscaling_config"] |= values["gateways"]
    gateway["user_config"] = values.get("user_config", {})
    return as_yaml(config)
