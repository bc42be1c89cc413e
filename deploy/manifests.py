"""Rendered from the Helm chart: the kustomizations, and the RayService that `forebay plan` fills in."""

import json
import os
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from serve_app.cli.plan.kuberay import chart_values
from serve_app.cli.plan.report import as_yaml
from serve_app.config import gpus

ROOT = Path(__file__).parent.parent
CHART = ROOT / "deploy/helm/forebay"
GPU_TYPES = ("t4", "l4", "a10g", "a100", "h100")
HELM = shutil.which("helm", path=f"{ROOT}/.tools/bin{os.pathsep}{os.environ.get('PATH', '')}")

Objects = dict[tuple[str, str], Any]  # by kind and name

_PLAIN = {
    "secret": {"create": False},
    "redis": {"enabled": False},
    "ingress": {"host": "forebay.example.com"},
}
_REDIS = {"redis": {"enabled": True}}
_COMPONENTS: dict[str, Any] = {
    "redis": _REDIS,
    "shared-cache": {"cache": {"shared": True}},
    "monitoring": {"monitoring": {"enabled": True}},
}
_CONFIG = "/spec/serveConfigV2"
_SERVICE = ("RayService", "forebay")


def render(values: dict[str, Any]) -> Objects:
    command = [HELM or "helm", "template", "forebay", str(CHART), "--values", "-"]
    text = subprocess.check_output(command, input=json.dumps(_PLAIN | values), text=True)
    return {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(text) if each}


def rendered_files() -> dict[str, str]:
    base = render({})
    files = _folder("base", base, "Kustomization")
    for name, values in _COMPONENTS.items():
        objects = render(values)
        objects[_SERVICE]["spec"]["serveConfigV2"] = base[_SERVICE]["spec"]["serveConfigV2"]  # an overlay's
        added = {key: each for key, each in objects.items() if key not in base}
        files |= _folder(f"components/{name}", added, "Component", patches=_patches(base, objects))
    for gpu in GPU_TYPES:
        values = chart_values(yaml.safe_load((ROOT / f"configs/{gpu}.yaml").read_bytes()))
        files[f"{gpu}/kustomization.yaml"] = _kustomization(
            resources=["../base"], patches=_patches(base, render(values))
        )
        config = render(values | _REDIS)[_SERVICE]["spec"]["serveConfigV2"]
        files[f"with-redis/{gpu}/kustomization.yaml"] = _kustomization(
            resources=[f"../../{gpu}"],
            components=["../../components/redis"],
            patches=[_patch(_SERVICE, [{"op": "add", "path": _CONFIG, "value": config}])],
        )
    spot = render(chart_values(yaml.safe_load((ROOT / "configs/examples/spot.yaml").read_bytes())))
    files["spot/kustomization.yaml"] = _kustomization(resources=["../base"], patches=_patches(base, spot))
    return {f"deploy/kuberay/{name}": text for name, text in files.items()} | {
        "serve_app/cli/plan/rayservice.yaml": _dump([_for_plan()])
    }


def _for_plan() -> dict[str, Any]:
    """The chart's RayService with a group for each GPU type, and the other forms that such a group takes."""
    models = [{"model": name, "gpu": name} for name in gpus.GPU_TYPES]
    larger = [name for name, gpu in gpus.GPU_TYPES.items() if gpu.largest_gib > gpu.memory_gib]
    service = render({"models": models})[_SERVICE]
    resting = [model | {"name": f"{model['gpu']}-2", "min_replicas": 0} for model in models]
    varied = {
        "models": models + resting,
        "workerGroups": {name.lower(): {"largerGpu": True} for name in larger},
    }
    _, *groups = render(varied)[_SERVICE]["spec"]["rayClusterConfig"]["workerGroupSpecs"]
    pods = {group["groupName"]: group["template"]["spec"] for group in groups}
    return {
        "service": service,
        "larger_affinity": {name: pods[name.lower()]["affinity"] for name in larger},
        "shared_memory": {
            name: pod["containers"][0]["resources"]["limits"]["memory"] for name, pod in pods.items()
        },
    }


def _folder(folder: str, objects: Objects, kind: str, **parts: list[Any]) -> dict[str, str]:
    """A kustomization, with a file for each kind of object."""
    by_file: dict[str, list[Any]] = {}
    for each in objects.values():
        by_file.setdefault(f"{each['kind'].lower()}.yaml", []).append(each)
    files = {f"{folder}/{name}": _dump(listed) for name, listed in by_file.items()}
    return files | {f"{folder}/kustomization.yaml": _kustomization(kind, resources=sorted(by_file), **parts)}


def _kustomization(kind: str = "Kustomization", **parts: list[Any]) -> str:
    version = "v1alpha1" if kind == "Component" else "v1beta1"
    given = {name: part for name, part in parts.items() if part}
    return as_yaml({"apiVersion": f"kustomize.config.k8s.io/{version}", "kind": kind, **given})


def _patches(base: Objects, objects: Objects) -> list[dict[str, Any]]:
    return [_patch(key, steps) for key in base if (steps := list(_changes(base[key], objects[key], "")))]


def _patch(key: tuple[str, str], steps: list[dict[str, Any]]) -> dict[str, Any]:
    return {"target": {"kind": key[0], "name": key[1]}, "patch": as_yaml(steps)}


def _changes(old: Any, new: Any, path: str) -> Iterator[dict[str, Any]]:
    """A JSON patch that touches no more than it must, so that overlays and components combine."""
    if isinstance(old, dict) and isinstance(new, dict) and old.keys() <= new.keys():
        for key, value in new.items():
            place = f"{path}/{key.replace('/', '~1')}"
            yield from (
                _changes(old[key], value, place)
                if key in old
                else [{"op": "add", "path": place, "value": value}]
            )
    elif isinstance(old, list) and isinstance(new, list) and len(old) <= len(new):
        for position, value in enumerate(old):
            yield from _changes(value, new[position], f"{path}/{position}")
        yield from ({"op": "add", "path": f"{path}/-", "value": value} for value in new[len(old) :])
    elif old != new:
        yield {"op": "replace", "path": path, "value": new}


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", text, style="|" if "\n" in text else None)


_Dumper.add_representer(str, _Dumper.represent_text)


def _dump(objects: list[Any]) -> str:
    """Large parts that repeat are written once, as YAML aliases."""
    return yaml.dump_all([_shared(each, {}) for each in objects], Dumper=_Dumper, sort_keys=False, width=1000)


def _shared(value: Any, seen: dict[str, Any]) -> Any:
    if isinstance(value, dict):
        value = {key: _shared(each, seen) for key, each in value.items()}
    elif isinstance(value, list):
        value = [_shared(each, seen) for each in value]
    return seen.setdefault(text, value) if len(text := json.dumps(value)) > 90 else value
