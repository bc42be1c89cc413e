"""Repairs to the worker of vLLM 0.32's CPU build."""

from collections.abc import Callable
from typing import Any

import torch
from vllm.distributed import get_pp_group
from vllm.v1.worker.cpu_worker import CPUWorker


class _PositionGenerator(torch.Generator):  # type: ignore[misc]
    """Seeded afresh for each token, so it has nothing to rewind."""

    def get_offset(self) -> int:
        return 0

    def set_offset(self, offset: int) -> Any:
        return self


class CpuWorker(CPUWorker):  # type: ignore[misc]
    def init_device(self) -> None:
        super().init_device()
        if self.lora_config:
            _mask_rows_without_adapter()
        if self.speculative_config:
            _constrain_drafts()
        if self.model_config.enforce_eager:
            # Even in eager mode, logprobs would start a C++ compiler and stall every stream meanwhile.
            torch.compiler.set_stance("force_eager")

    def load_model(self, *args: Any, **options: Any) -> None:
        super().load_model(*args, **options)
        runner = self.model_runner
        if not get_pp_group().is_first_rank and getattr(runner, "intermediate_tensors", ()) is None:
            # A pipeline's stage gets its input buffers in a warm-up, which eager mode skips.
            runner.intermediate_tensors = runner.model.make_empty_intermediate_tensors(
                batch_size=runner.max_num_tokens, dtype=self.model_config.dtype, device=self.device
            )

    def sample_tokens(self, grammar_output: Any) -> Any:
        # After each part of a seeded prompt, the runner rewinds its generator in a way that only CUDA's
        # has, and the engine dies. Seeding by position avoids that, and lets a seeded request migrate.
        batch: Any = getattr(self.model_runner, "input_batch", None)  # V2 seeds by position itself
        for index in getattr(batch, "generators", ()):
            request = self.model_runner.requests[batch.req_ids[index]]
            generator = batch.generators[index] = _PositionGenerator()
            generator.manual_seed(hash((request.sampling_params.seed, request.num_tokens)))
        return super().sample_tokens(grammar_output)


def _constrain_drafts() -> None:
    """The kernel that gives each draft its request's temperature, `top_k` and `top_p` leaves them unset."""
    from vllm.v1.sample import rejection_sampler
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p

    def constrained(logits: Any, draft_ends: Any, sampling: Any) -> Any:
        if sampling.all_greedy or not len(logits):  # `top_k` alone cannot take a step with no drafts
            return logits
        owners = torch.repeat_interleave(draft_ends.diff(prepend=draft_ends.new_zeros(1)))
        temperature = sampling.temperature[owners]
        top_k, top_p = (None if each is None else each[owners] for each in (sampling.top_k, sampling.top_p))
        logits.div_(temperature.where(temperature > 0, 1)[:, None])
        return apply_top_k_top_p(logits, top_k, top_p)

    rejection_sampler.apply_sampling_constraints = constrained


def _mask_rows_without_adapter() -> None:
    """A token with no adapter has the slot -1, which these kernels take to mean the last adapter."""
    from vllm.lora.ops.torch_ops import lora_ops
    from vllm.lora.punica_wrapper import punica_cpu

    for name in ("bgmv_expand", "bgmv_expand_slice"):
        kernel = _masked(getattr(lora_ops, name))
        for module in (lora_ops, punica_cpu):
            setattr(module, name, kernel)


def _masked(kernel: Callable[..., None]) -> Callable[..., None]:
    def masked(inputs: Any, weights: Any, output: Any, slots: Any, *args: Any, **options: Any) -> None:
        kernel(inputs.masked_fill((slots < 0)[:, None], 0), weights, output, slots, *args, **options)

    return masked
