"""LoRA on the `transformers` engine. The base weights are never changed, so the base model pays nothing."""

import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load
from torch.nn.functional import embedding, linear
from transformers.pytorch_utils import Conv1D

from serve_app.core.errors import AdapterRefused
from serve_app.engines.checks import why_not_frozen
from serve_app.models.adapter_checks import OUTSIDE_TEXT, updates_of
from serve_app.models.adapter_files import WEIGHTS, read_adapter


class LoraWeights:
    def __init__(self, network: Any, folder: Path) -> None:
        """Blocks. Raises `AdapterRefused`."""
        files, tensors = read_adapter(folder), load((folder / WEIGHTS).read_bytes())
        self._updates = []
        for name, update in updates_of(files).items():
            module = _module_named(network, name)
            if (sizes := _sizes(module, name)) != (update.inputs, update.outputs):
                raise AdapterRefused(
                    f"it was made for another base model: its '{name}' maps {update.inputs} to "
                    f"{update.outputs} values, and the model's {sizes[0]} to {sizes[1]}."
                )
            if update.frozen and (why := why_not_frozen(name, tensors[update.frozen], module.weight)):
                raise AdapterRefused(why)
            scale = _scale(files.config, name, update.rank) * float(getattr(module, "embed_scale", 1))
            a, b = (tensors[part].to(network.device, torch.float32) for part in (update.a, update.b))
            self._updates.append((module, a, b, scale))

    @contextmanager
    def applied(self) -> Iterator[None]:
        """To the passes that this thread makes meanwhile."""
        with ExitStack() as hooks:
            for module, *update in self._updates:
                hook = partial(_add_update, threading.get_ident(), *update)
                hooks.enter_context(module.register_forward_hook(hook))
            yield


def _add_update(thread: int, a: Any, b: Any, scale: float, module: Any, inputs: Any, output: Any) -> Any:
    if threading.get_ident() != thread:
        return output
    looks_up = isinstance(module, torch.nn.Embedding)
    narrow = embedding(inputs[0], a.T) if looks_up else linear(inputs[0].float(), a)
    return (output + linear(narrow, b) * scale).to(output.dtype)


def _module_named(network: Any, name: str) -> Any:
    if OUTSIDE_TEXT.search(name):
        raise AdapterRefused(f"it changes '{name}', and only the language model can be adapted here.")
    modules = dict(network.named_modules())
    # What wraps a vision model's layers has had other names in other versions of Transformers.
    if name not in modules and (inner := re.search(r"\b(layers\.\d+\..*|embed_tokens)$", name)):
        name, modules = inner[1], dict(network.get_decoder().named_modules())
    if name not in modules:
        raise AdapterRefused(f"it was made for another base model: this one has no '{name}'.")
    return modules[name]


def _sizes(module: Any, name: str) -> tuple[int, ...]:
    if isinstance(module, torch.nn.Linear):
        return module.in_features, module.out_features
    if isinstance(module, Conv1D | torch.nn.Embedding):
        return tuple(module.weight.shape)
    raise AdapterRefused(f"it changes '{name}', which is no linear layer or embedding. Use 'engine: vllm'.")


def _scale(config: Mapping[str, Any], module: str, rank: int) -> float:
    alphas = (config.get("alpha_pattern") or {}).items()
    own = (alpha for pattern, alpha in alphas if re.fullmatch(rf"(.*\.)?({pattern})", module))
    return float(next(own, config["lora_alpha"]) / (rank**0.5 if config.get("use_rslora") else rank))
