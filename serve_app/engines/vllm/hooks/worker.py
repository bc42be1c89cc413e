"""What Forebay adds to vLLM's worker processes, where the weights are.

vLLM imports this module in each worker before it loads the model. That import must not fail, so
vLLM's internals are imported where they are used.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from safetensors import safe_open

from serve_app.engines.checks import why_not_frozen

_ROWS_AT_ONCE = 256  # the KV cache has taken nearly all free memory
_WORDS_AT_ONCE = 2**23


class InputEmbeddings:
    get_model: Any  # vLLM mixes this class into its worker
    model_runner: Any

    def hook_misfit(self, name: str) -> str | None:
        """Why that hook does not fit, if it does not. Every rank must run this together."""
        trials = {
            "vllm_adapters": lambda: _try_adapters(self),
            "vllm_input_embeddings": lambda: self.mean_input_embedding([0]),
        }
        return _failed_repairs.get(name) or (_failure(trials[name]) if name in trials else None)

    def weights_checksum(self) -> int:
        sums = [
            sum(part.sum(dtype=torch.int64) for part in _words(weight).split(_WORDS_AT_ONCE))
            for weight in self.get_model().parameters()
        ]
        return hash(tuple(map(int, sums)))

    def adapter_misfits(self, updates: Mapping[str, Sequence[int]]) -> dict[str, str]:
        """Why each weight that has no place here has none. `updates` gives their inputs and outputs."""
        from vllm.lora.layers import LogitsProcessorWithLoRA

        manager, found = self.model_runner.lora_manager._adapter_manager, {}
        packed = manager.packed_modules
        parts = {part: (whole, n) for whole, names in packed.items() for n, part in enumerate(names)}
        for tensor, sizes in updates.items():
            if ".experts" in (name := _layer_name(manager, tensor)):
                continue  # they have several layouts, which vLLM checks
            whole, part = parts.get(name, (name, None))
            if (module := manager.modules.get(whole)) is None or isinstance(module, LogitsProcessorWithLoRA):
                found[tensor] = (
                    f"it changes '{name}', which this model lacks or vLLM does not adapt. Merge it into the "
                    "model, or try vllm.enable_tower_connector_lora for a vision encoder, or "
                    "vllm.enable_lora_embedding_modules for the input embeddings."
                )
                continue
            ours = _sizes(module.base_layer, part, len(packed.get(whole, ())))
            if ours and ours != tuple(sizes):
                found[tensor] = (
                    f"it was made for another base model: its '{name}' maps {sizes[0]} to {sizes[1]} values, "
                    f"and the model's {ours[0]} to {ours[1]}."
                )
        return found

    def adapter_changes_embedding(self, path: str, frozen: Mapping[str, str]) -> str | None:
        """vLLM passes over an adapter's copy of an embedding. `frozen` names each copy, by its update."""
        manager = self.model_runner.lora_manager._adapter_manager
        for tensor, copy in frozen.items():
            if (module := manager.modules.get(name := _layer_name(manager, tensor))) is None:
                continue  # another pipeline stage has it
            part = module.base_layer.shard_indices
            with safe_open(path, "pt") as file:
                saved = file.get_slice(copy)[part.org_vocab_start_index : part.org_vocab_end_index]
            if why := why_not_frozen(name, saved, module.base_layer.weight[: part.num_org_elements]):
                return why
        return None

    def mean_input_embedding(self, token_ids: list[int]) -> list[float] | None:
        """Every rank must run this together: each holds a part of the vocabulary."""
        from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding

        tables = (
            module
            for module in self.get_model().modules()
            if isinstance(module, VocabParallelEmbedding) and not isinstance(module, ParallelLMHead)
        )
        # A vision tower comes first, and may keep its positions in such a table.
        if (table := max(tables, key=lambda table: table.org_vocab_size, default=None)) is None:
            return None  # a later pipeline stage
        with torch.inference_mode():
            counted = torch.tensor(list(Counter(token_ids).items()), device=next(table.parameters()).device)
            total: Any = sum(
                part[:, 1].float() @ table(part[:, 0].contiguous()).float()
                for part in counted.split(_ROWS_AT_ONCE)
            )
            return list((total / len(token_ids)).tolist())


def _words(weight: Any) -> Any:
    """Its bits as integers, whose sum is exact in any order and any number format."""
    flat = weight.detach().reshape(-1)
    return flat.view({1: torch.uint8, 2: torch.int16}.get(flat.element_size(), torch.int32))


def _try_adapters(worker: InputEmbeddings) -> None:
    """A weight for no layer, and one of the wrong size, must both be found out."""
    manager = worker.model_runner.lora_manager._adapter_manager
    layers = {name: getattr(each, "base_layer", None) for name, each in manager.modules.items()}
    linear = [
        name for name, layer in layers.items() if hasattr(layer, "output_size") and ".experts" not in name
    ]
    wrong = {f"base_model.model.{name}.lora_A.weight": (0, 0) for name in ("nowhere", *linear[:1])}
    if len(worker.adapter_misfits(wrong)) < len(wrong) or not (linear or manager.lora_config.target_modules):
        raise LookupError("an adapter's weights cannot be checked against the model's layers")


def _layer_name(manager: Any, tensor: str) -> str:
    from vllm.lora.utils import parse_fine_tuned_lora_name

    mapper = getattr(manager.model, "hf_to_vllm_mapper", None)
    return str(parse_fine_tuned_lora_name(tensor, mapper and mapper.get_rename_mapper())[0])


def _sizes(layer: Any, part: int | None, parts: int) -> tuple[int, int] | None:
    """As in the checkpoint, before tensor parallelism splits or repeats anything. None if unknown."""
    if hasattr(layer, "org_vocab_size"):
        return layer.org_vocab_size, layer.embedding_dim
    if not hasattr(layer, "output_size"):
        return None
    outputs = getattr(layer, "output_sizes", [layer.output_size])
    if hasattr(layer, "total_num_kv_heads"):
        heads, value_width = layer.total_num_kv_heads, getattr(layer, "v_head_size", layer.head_size)
        outputs = [layer.total_num_heads * layer.head_size, heads * layer.head_size, heads * value_width]
    if part is None:
        return layer.input_size, sum(outputs)
    return (layer.input_size, outputs[part]) if parts == len(outputs) else None


def _leave_heads_unadapted() -> None:
    """vLLM picks the head's adapter by a row's place among the sampled tokens, also for a prompt's
    log-probabilities. Those rows would get other requests' adapters, and on the CPU end the engine."""
    from vllm.lora.layers import LogitsProcessorWithLoRA

    def set_mapping(head: Any, punica_wrapper: Any) -> None:
        head.punica_wrapper = SimpleNamespace(add_lora_logits=lambda logits, *_: logits)

    assert callable(LogitsProcessorWithLoRA.set_mapping)
    LogitsProcessorWithLoRA.set_mapping = set_mapping


def _repair_v1_sampler() -> None:
    from serve_app.engines.vllm.hooks.v1_sampler import keep_neighbours_alternatives

    keep_neighbours_alternatives()


def _failure(function: Callable[[], object]) -> str | None:
    try:
        function()
    except Exception as error:
        return f"It does not fit this vLLM's worker: {error!r}."
    return None


_failed_repairs = {
    "vllm_adapters": _failure(_leave_heads_unadapted),
    "vllm_listed_logprobs": _failure(_repair_v1_sampler),
}
