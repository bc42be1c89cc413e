import json
import re
from pathlib import Path

import pytest
import typer
import yaml
from typer.testing import CliRunner

from serve_app.cli.plan import plan
from serve_app.config.file import parse_config, read_config
from serve_app.config.gpus import GPU_TYPES
from serve_app.policy.gateways import gateways_for_traffic
from serve_app.sizing.fit import check_fit
from tests.support.architectures import BY_ID, DEEPSEEK_V3, PHI3, QWEN3_8B, QWEN3_32B, model_folder
from tests.support.programs import ROOT

app = typer.Typer()
app.command()(plan)


@pytest.fixture
def run_plan(tmp_path):
    def run(config, *flags):
        return CliRunner().invoke(app, [model_folder(tmp_path, config), *flags], catch_exceptions=False)

    return run


def planned_model(result):
    assert result.exit_code == 0, result.stderr
    return parse_config(yaml.safe_load(result.stdout)).settings.models[0]


def test_the_plan_for_phi3_on_a_t4_is_the_shipped_config(run_plan):
    result = run_plan(PHI3, "--gpu", "t4")

    shipped = read_config(ROOT / "configs/t4.yaml").settings.models[0]
    assert planned_model(result).model_copy(update={"model": shipped.model, "name": shipped.name}) == shipped
    for figure in ("7.12 GiB", "393,216 bytes", "13,648 tokens", "13 of 1,024 tokens, or 4 of 4,096"):
        assert figure in result.stdout


@pytest.mark.parametrize(
    ("config", "flags", "gpus", "nodes", "stages"),
    [
        (DEEPSEEK_V3, "--gpu H100", 16, 2, 2),
        (DEEPSEEK_V3, "--gpu H100 --gpus-per-node 4", 12, 3, 3),
        (DEEPSEEK_V3, "--gpu H100 --gpus-per-replica 32", 32, 4, 4),
        (DEEPSEEK_V3, "--gpu H200 --gpus-per-replica 8", 8, 1, 1),
        (QWEN3_32B, "--gpu L4 --gpus-per-node 1", 4, 4, 4),
        (QWEN3_32B, "--gpu L4 --gpus-per-replica 12", 12, 2, 6),  # its heads do not split in six
    ],
)
def test_tensor_parallelism_stays_within_a_node_and_a_pipeline_joins_them(
    run_plan, config, flags, gpus, nodes, stages
):
    model = planned_model(run_plan(config, *flags.split()))

    assert (model.gpus, model.nodes, model.vllm.get("pipeline_parallel_size", 1)) == (gpus, nodes, stages)
    assert check_fit(model, download=False) == []


def test_a_vision_encoder_and_its_largest_image_take_their_memory_from_the_kv_cache(run_plan, tmp_path):
    tower = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "spatial_merge_size": 2}
    config = {"text_config": QWEN3_8B, "vision_config": tower | {"out_hidden_size": 4096}}
    processor = {"processor_class": "Qwen3VLProcessor", "patch_size": 16, "size": {"longest_edge": 2**24}}
    Path(model_folder(tmp_path, config), "preprocessor_config.json").write_text(json.dumps(processor))

    choices = [], ["--image-processor", '{"max_pixels": 4194304}'], ["--text-only"]
    results = [run_plan(config, "--gpu", "h100", "--slots", "64", *flags) for flags in choices]

    whole, small, text = (
        int(re.search(r"KV cache +([\d,]+)", r.stdout)[1].replace(",", "")) for r in results
    )
    token_bytes = 2 * (4 * (4 * 1152 + 3 * 4304) + 4096)  # four patches in a layer, and the token's feature
    assert small - whole == pytest.approx((16_384 - 8192) * token_bytes / 147_456, abs=16)
    assert text - small == pytest.approx((8192 * token_bytes + 2 * 451e6) / 147_456, rel=0.01)
    assert "0.45 billion of the parameters" in results[0].stdout and "16,384 tokens each" in results[0].stdout
    assert planned_model(results[1]).image_processor == {"max_pixels": 4194304}
    assert planned_model(results[2]).max_images == 0 and "Vision" not in results[2].stdout


def test_adapters_take_their_memory_from_the_kv_cache(run_plan):
    flags = "--gpu", "h100", "--slots", "64"
    results = run_plan(QWEN3_8B, *flags), run_plan(QWEN3_8B, *flags, "--max-lora-rank", "64")

    # In each of 36 layers: q and o, k and v, and three for the MLP. Then the embedding and the head.
    sides = 36 * (2 * 8192 + 2 * 5120 + 3 * 16384) + 2 * (151_936 + 4096)
    without, beside = (int(re.search(r"KV cache +([\d,]+)", r.stdout)[1].replace(",", "")) for r in results)
    assert without - beside == pytest.approx(8 * 64 * 2 * sides / 147_456, abs=16)
    assert "2.90 GiB, for 8 of rank 64" in results[1].stdout and planned_model(results[1]).lora
    assert (
        "'max_loras: 2'"
        in run_plan(QWEN3_8B, "--gpu", "l4", "--max-lora-rank", "256", "--max-loras", "9").stderr
    )


@pytest.mark.parametrize("gpu", GPU_TYPES)
def test_whatever_it_writes_passes_the_check(run_plan, gpu):
    written = 0
    for config in BY_ID.values():
        result = run_plan(config, "--gpu", gpu)
        if result.exit_code == 0:
            assert check_fit(planned_model(result), download=False) == []
            written += 1
        else:
            assert "The weights" in result.stderr
    assert written >= 4


def test_an_open_context_shrinks_to_the_cache_and_a_named_one_is_refused(run_plan):
    assert planned_model(run_plan(QWEN3_8B, "--gpu", "L4")).context_tokens == 16384
    assert "beyond the KV cache" in run_plan(QWEN3_8B, "--gpu", "L4", "--context-tokens", "40960").stderr


def test_the_larger_a100_takes_what_the_smaller_cannot(run_plan):
    assert run_plan(QWEN3_32B, "--gpu", "A100").exit_code == 1
    assert planned_model(run_plan(QWEN3_32B, "--gpu", "A100", "--memory-gib", "80")).gpu == "A100"
    service = run_plan(QWEN3_32B, "--gpu", "A100", "--memory-gib", "80", "--kuberay").stdout
    assert "A100-SXM4-80GB" in service
    assert "40GB" not in service


def test_a_model_beyond_the_formula_gets_a_config_that_says_so(run_plan):
    result = run_plan({"model_type": "novel"}, "--gpu", "T4")

    assert "beyond the formula" in result.stdout
    assert planned_model(result).vllm["dtype"] == "float16"


def test_an_encoder_is_planned_as_an_embedding_model(run_plan):
    assert (
        planned_model(run_plan(BY_ID["sentence-transformers/all-MiniLM-L6-v2"], "--gpu", "L4")).task
        == "embed"
    )


def test_a_ray_service_has_pods_the_size_of_a_replica(run_plan, tmp_path):
    path = tmp_path / "service.yaml"
    result = run_plan(QWEN3_32B, "--gpu", "L4", "--gpus-per-replica", "4", "--kuberay", "-o", str(path))

    spec = yaml.safe_load(path.read_text())["spec"]
    group = spec["rayClusterConfig"]["workerGroupSpecs"][1]
    assert group["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == "4"
    assert parse_config(yaml.safe_load(spec["serveConfigV2"])).settings.models[0].gpus == 4
    assert f"kubectl apply -f {path}" in result.stdout


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--gpu A10", "Did you mean 'A10G'?"),
        ("--gpu T4 --dtype BFloat16", "no bfloat16"),
        ("--gpu T4 --kv-cache-dtype fp8", "KV cache in fp8"),
        ("--gpu T4 --dtype int3", "Choose from"),
        ("--gpu T4 --gpu-memory-utilization 85", "gpu_memory_utilization"),
        ("--gpu T4 --gpu-memory-utilization nan", "gpu_memory_utilization"),
        ("--gpu T4 --memory-gib 40", "--memory-gib"),
        ("--gpu T4 --min-replicas 3 --max-replicas 2", "--min-replicas"),
        ("--gpu T4 -o /", "directory"),
    ],
)
def test_a_mistake_gets_one_message_and_no_config(run_plan, flags, message):
    result = run_plan(PHI3, *flags.split())

    assert (result.exit_code, result.stdout) == (1, "")
    assert message in result.stderr


@pytest.mark.parametrize("kuberay", [False, True])
def test_the_gateways_scale_and_are_sized_for_the_replicas(run_plan, kuberay):
    def bounds(*flags):
        document = yaml.safe_load(
            run_plan(QWEN3_8B, "--gpu", "H100", *flags, *["--kuberay"] * kuberay).stdout
        )
        document = yaml.safe_load(document["spec"]["serveConfigV2"]) if kuberay else document
        scaling = parse_config(document).application["deployments"][0]["autoscaling_config"]
        return scaling["min_replicas"], scaling["max_replicas"]

    assert bounds("--min-replicas", "0", "--tokens-per-second", "1") == ((2, 4) if kuberay else (1, 2))
    least, most = bounds("--min-replicas", "50", "--max-replicas", "100", "--tokens-per-second", "9000")
    assert (least, most) == (gateways_for_traffic(450_000, 256), 2 * gateways_for_traffic(900_000, 256))
