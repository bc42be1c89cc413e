"""What surrounds vLLM's start: its variables, its failures and its capacity. No vLLM is needed."""

import os
import re
import shutil
import sysconfig
from types import SimpleNamespace

import pytest

from serve_app.config.model import ModelSettings
from serve_app.core.errors import StartFailed
from serve_app.engines.vllm.capacity import capacity_of
from serve_app.engines.vllm.environment import set_environment
from serve_app.engines.vllm.failures import naming_remedy
from serve_app.models.failures import explaining_failure


@pytest.fixture
def environment(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", {"PATH": "/usr/bin", "CUDA_HOME": str(tmp_path)})
    return os.environ


def test_without_nvcc_no_kernel_that_needs_it_is_chosen(environment):
    set_environment()

    assert (environment["VLLM_USE_DEEP_GEMM"], environment["VLLM_USE_FLASHINFER_SAMPLER"]) == ("0", "0")


def test_with_nvcc_vllm_chooses_and_finds_ninja_beside_this_python(environment, tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/nvcc").symlink_to(shutil.which("true"))

    set_environment()

    assert not environment.keys() & {"VLLM_USE_DEEP_GEMM", "VLLM_USE_FLASHINFER_SAMPLER"}
    assert environment["PATH"].split(os.pathsep) == ["/usr/bin", sysconfig.get_path("scripts")]


def failure_of(error):
    model = ModelSettings(model="org/model")
    with pytest.raises(StartFailed) as failure, explaining_failure(model), naming_remedy(model):
        raise error
    return str(failure.value)


@pytest.mark.parametrize(
    ("words", "remedy"),
    [
        ("Found no NVIDIA driver on your system.", "R580 or newer.*--gpus all"),
        ("libcuda.so.1: cannot open shared object file", "no NVIDIA driver"),
        ("The NVIDIA driver on your system is too old (found version 12040).", "too old.*R580"),
        ("Free memory on device cuda:0 (3.1/22.03 GiB) on startup is less", "only 3.1 of the GPU's 22.03"),
        (
            "max seq len (40960), (5.6 GiB KV\ncache... maximum model length is 28000.",
            "context_tokens: 28000",
        ),
        ("No available memory for the cache blocks.", "Raise 'vllm.gpu_memory_utilization'"),
        ("CUDA out of memory occurred when warming up sampler", "Lower 'slots' or"),
        ("CUDA out of memory. Tried to allocate 2.00 GiB.", "quantised weights"),
        ("Engine core initialization failed. Failed core proc(s): {'EngineCore': -9}", "host ran out"),
        ("[Errno 28] No space left on device", "disk is full.*VLLM_CACHE_ROOT"),
        ("Insufficient space in /dev/shm for a buffer", "--shm-size"),
        ("Could not find nvcc and default cuda_home='/usr/local/cuda' doesn't exist", "CUDA 13 toolkit"),
        ("Failed to find C compiler. Please specify via CC", r"g\+\+"),
    ],
)
def test_a_failure_becomes_one_short_line_with_the_remedy(words, remedy):
    message = failure_of(RuntimeError(words))

    assert re.search(remedy, message)
    assert message.startswith("Cannot load 'org/model': ")
    assert len(message) < 250


def test_an_unknown_failure_keeps_its_own_first_words():
    message = failure_of(RuntimeError("Ninja build failed.\n" + "a line of the compiler\n" * 500))

    assert "Ninja build failed. a line" in message
    assert len(message) < 500


def capacity(kinds, *, blocks, block_size=16, concurrency=1.0):
    config = SimpleNamespace(
        cache_config=SimpleNamespace(
            num_gpu_blocks=blocks,
            enable_prefix_caching=True,
            kv_cache_max_concurrency=concurrency,
            use_replayssm=False,
        ),
        scheduler_config=SimpleNamespace(max_num_seqs=256, max_num_batched_tokens=512),
        model_config=SimpleNamespace(max_model_len=4096),
        num_speculative_tokens=0,
    )
    return capacity_of(config, [{"kind": kind, "block_size": block_size} for kind in kinds])


def test_a_window_caps_a_request_and_does_not_enlarge_the_pool():
    # Phi-3-mini on a T4: a full context holds 193 blocks, and vLLM reports 853 / 193 such contexts.
    held = capacity(["sliding_window"], blocks=853, concurrency=853 / 193)

    assert (held.kv_tokens, held.request_kv_tokens) == (852 * 16, 3084)


def test_groups_share_one_pool():
    assert capacity(["sliding_window"] * 5 + ["full_attention"], blocks=6001).kv_tokens == 16_000


def test_recurrent_states_bound_the_slots():
    held = capacity(["mamba"] * 3 + ["full_attention"], blocks=701, block_size=544)

    assert (held.slots, held.kv_tokens) == (100, 700 * 544)


@pytest.mark.parametrize("kinds", [[], ["encoder_only_attention"], ["mamba"]])
def test_a_model_with_no_attention_cache_is_bounded_by_its_slots(kinds):
    assert capacity(kinds, blocks=1000).kv_tokens == 256 * 4096
