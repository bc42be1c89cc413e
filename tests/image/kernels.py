"""Which kernels vLLM picks for each shipped config on its GPU type, and whether this image can build them.

It needs vLLM's CUDA build, and no GPU. From the root of the checkout:
    docker run --rm -v "$PWD:/src:ro" -w /src forebay:0.1.0 python -m tests.image.kernels
"""

import os
import subprocess
import sys
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

from serve_app.config.file import read_config
from serve_app.config.gpus import GPU_TYPES
from serve_app.engines.vllm.environment import set_environment
from tests.support.architectures import BY_ID

ARCHITECTURES = {
    "phi3": "Phi3ForCausalLM",
    "llama": "LlamaForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
}
STORED = {
    "awq": {"zero_point": True, "version": "gemm"},
    "fp8": {"activation_scheme": "dynamic", "weight_block_size": [128, 128]},
}


def cases():
    found = {}
    for path in sorted(Path("configs").rglob("*.yaml")):
        model = read_config(path).settings.models[0]
        if model.engine == "vllm" and model.gpu:
            # One GPU's layers choose as those of several do.
            found[path.stem] = (
                model.model_copy(update={"gpus_per_replica": 1}),
                GPU_TYPES[model.gpu].capability,
            )
    l4, capability = found["l4"]
    found["l4-fp8-cache"] = l4.model_copy(update={"vllm": l4.vllm | {"kv_cache_dtype": "fp8"}}), capability
    found["b200"] = l4, 10.0
    return found


def stand_in_for_gpu(capability):
    """vLLM's real CUDA platform, with answers in place of the driver's."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # vLLM then keeps Triton, although no driver answers
    import torch
    import vllm.platforms

    major, minor = divmod(round(capability * 10), 10)
    os.environ["FLASHINFER_CUDA_ARCH_LIST"] = f"{major}.{minor}" + "a" * (major >= 9)
    properties = SimpleNamespace(
        name="GPU",
        major=major,
        minor=minor,
        total_memory=2**36,
        multi_processor_count=64,
        is_integrated=False,
    )
    torch.cuda.get_device_properties = lambda *_: properties
    torch.cuda.get_device_capability = lambda *_: (major, minor)
    torch.cuda.current_device = torch.accelerator.current_device_index = lambda: 0
    from vllm.platforms.cuda import NonNvmlCudaPlatform

    vllm.platforms.current_platform = NonNvmlCudaPlatform()


def choices(model, folder):
    import torch
    from transformers import AutoConfig
    from vllm.config import set_current_vllm_config
    from vllm.distributed import init_distributed_environment, initialize_model_parallel
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype
    from vllm.v1.sample.ops.topk_topp_sampler import flashinfer_sampler_supported

    from serve_app.engines.vllm.loading import build_config

    class NoGpuMemory(torch.overrides.TorchFunctionMode):
        """Some layers name the GPU outright."""

        def __torch_function__(self, function, types, args=(), kwargs=None):
            on_gpu = str((kwargs := kwargs or {}).get("device")).startswith("cuda")
            return function(*args, **(kwargs | {"device": "meta"} if on_gpu else kwargs))

    stored = BY_ID[model.model] | {"num_hidden_layers": 1, "dtype": "bfloat16"}
    if quantised := stored.get("quantization_config"):
        stored["quantization_config"] = quantised | STORED[quantised["quant_method"]]
    AutoConfig.for_model(**stored, architectures=[ARCHITECTURES[stored["model_type"]]]).save_pretrained(
        folder
    )
    arguments = model.vllm | {"skip_tokenizer_init": True}
    config = build_config(model.model_copy(update={"model": folder, "vllm": arguments}))
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        initialize_model_parallel()
        with torch.device("meta"), NoGpuMemory():
            network = initialize_model(config)
    chosen = set()
    for layer in network.modules():
        if backend := getattr(layer, "attn_backend", None):
            chosen.add(backend.get_name())
        method = getattr(layer, "quant_method", None)
        for name in ("kernel", "fp8_linear", "experts_cls"):
            if kernel := getattr(method, name, None):
                chosen.add(getattr(kernel, "__name__", type(kernel).__name__))
    sampler = ["FlashInfer's sampler"] * flashinfer_sampler_supported()
    runner = "V2" if getattr(config, "use_v2_model_runner", True) else "V1"
    return [runner, config.additional_config["forebay_scheduler"].split(".")[-1], *sorted(chosen), *sampler]


def report(capability):
    """vLLM settles much at import, and remembers choices: a process for each GPU, a fork for each case."""
    set_environment()
    stand_in_for_gpu(capability)
    from vllm.model_executor.models import ModelRegistry

    import serve_app.engines.vllm.loading  # noqa: F401

    for name in ARCHITECTURES.values():  # or each is imported again, in a process of its own
        ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())

    def show(name, model):
        with TemporaryDirectory() as folder:
            print(f"{name} ({capability}): {', '.join(choices(model, folder))}", flush=True)

    for name, (model, its_capability) in cases().items():
        if its_capability == capability:
            (fork := get_context("fork").Process(target=show, args=(name, model))).start()
            fork.join()
            assert fork.exitcode == 0


def build():
    """Compile DeepGEMM's FP8 kernel source for an H100, and build and load one of FlashInfer's modules."""
    set_environment()
    headers = Path(find_spec("vllm").origin).parent / "third_party/deep_gemm/include"
    with TemporaryDirectory() as folder:
        (source := Path(folder, "gemm.cu")).write_text("#include <deep_gemm/impls/sm90_fp8_gemm_1d2d.cuh>\n")
        flags = ["-std=c++20", "--expt-relaxed-constexpr", "-arch=sm_90a", "-cubin", f"-I{headers}"]
        subprocess.run(["nvcc", *flags, source], cwd=folder, check=True)
    print("DeepGEMM's source compiles", flush=True)
    os.environ["FLASHINFER_CUDA_ARCH_LIST"] = "8.9"
    from flashinfer.jit.page import gen_page_module

    gen_page_module().build_and_load()
    print("FlashInfer's paged-cache module builds and loads")


def main(steps):
    """A step is a compute capability, or `build`."""
    steps = steps or [*sorted({str(capability) for _, capability in cases().values()}), "build"]
    with TemporaryDirectory() as driver:
        toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
        Path(driver, "libcuda.so.1").symlink_to(toolkit / "lib/stubs/libcuda.so")
        os.environ.update(LD_LIBRARY_PATH=driver, HF_HUB_OFFLINE="1", VLLM_LOGGING_LEVEL="ERROR")
        calls = ["build()" if step == "build" else f"report({float(step)})" for step in steps]
        commands = ([sys.executable, "-c", f"from tests.image.kernels import *; {call}"] for call in calls)
        return max(abs(subprocess.run(command).returncode) for command in commands)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
