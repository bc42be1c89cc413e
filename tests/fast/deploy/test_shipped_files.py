import re
import tomllib

import pytest
import yaml

from deploy import reference
from deploy.generate import generated
from deploy.manifests import CHART, GPU_TYPES
from serve_app.cluster.launch.connections import haproxy_balance
from serve_app.config import gpus
from serve_app.config.file import parse_config, read_config
from serve_app.sizing.fit import setup_of
from serve_app.sizing.memory import GIB
from serve_app.sizing.rules import fit
from tests.support.architectures import BY_ID
from tests.support.programs import ROOT

GPU_CONFIGS = [
    *(ROOT / f"configs/{gpu}.yaml" for gpu in GPU_TYPES),
    *sorted(ROOT.glob("configs/examples/*")),
]
BASE = ROOT / "deploy/kuberay/base/rayservice.yaml"


def test_no_derived_file_has_drifted_from_its_source():
    stale = [name for name, text in generated().items() if (ROOT / name).read_text(encoding="utf-8") != text]

    assert stale == [], "Run `python -m deploy.generate`."


@pytest.mark.parametrize("path", GPU_CONFIGS, ids=lambda path: path.stem)
def test_a_config_fits_its_gpu_and_its_comment_has_the_planners_figures(path):
    comment = " ".join(re.findall(r"^# (.*)", path.read_text(), re.MULTILINE))
    for model in [each for listed in read_config(path).settings.models for each in listed.variants]:
        sized = fit(BY_ID[model.model], setup_of(model, gpus.GPU_TYPES[model.gpu]))

        assert path.stem not in GPU_TYPES or model.gpu == path.stem.upper()
        if "GiB" in comment:
            assert f"{sized.weight_bytes / GIB:.1f} GiB" in comment
            assert f"{sized.kv_bytes_per_token // 1024} KiB" in comment
            assert f"about {sized.kv_tokens // 1000},000 tokens" in comment


def test_the_configuration_pages_example_is_valid():
    assert parse_config(yaml.safe_load(reference.EXAMPLE)).live.scaling["chat"].max_replicas == 4


def test_the_ray_service_names_the_versions_in_the_image():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    cluster = yaml.safe_load(BASE.read_text())["spec"]["rayClusterConfig"]

    assert f"ray[serve]=={cluster['rayVersion']}" in project["dependencies"]
    assert (
        cluster["headGroupSpec"]["template"]["spec"]["containers"][0]["image"]
        == f"forebay:{project['version']}"
    )


def test_the_pods_time_out_a_silent_client_as_forebay_up_does():
    cluster = yaml.safe_load(BASE.read_text())["spec"]["rayClusterConfig"]
    variables = cluster["workerGroupSpecs"][0]["template"]["spec"]["containers"][0]["env"]

    assert {"name": "RAY_SERVE_HAPROXY_BALANCE_ALGORITHM", "value": haproxy_balance()} in variables


def test_the_chart_has_a_size_and_node_labels_for_every_gpu_type():
    types = yaml.safe_load((CHART / "values.yaml").read_text())["gpuTypes"]

    assert {name.upper() for name, entry in types.items() if "nvidia" in entry} == gpus.GPU_TYPES.keys()


def test_the_dockerfile_copies_files_that_its_context_has():
    sources = re.findall(r"^COPY (.+) \S+$", (ROOT / "deploy/Dockerfile").read_text(), re.MULTILINE)
    admitted = re.findall(r"^!(.+)", (ROOT / "deploy/Dockerfile.dockerignore").read_text(), re.MULTILINE)

    assert sorted(" ".join(sources).split()) == sorted(admitted)
    assert [name for name in admitted if not (ROOT / name).exists()] == []
