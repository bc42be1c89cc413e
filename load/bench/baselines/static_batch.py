"""Transformers' own `generate` on one padded batch, with no server."""

from time import perf_counter


class StaticBatch:
    def __init__(self, model: str, threads: int) -> None:
        import torch
        from transformers import AutoModelForCausalLM

        torch.set_num_threads(threads)
        self._tensor = torch.tensor
        self._model = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval()

    def tokens_per_second(self, prompts: list[list[int]], max_tokens: int) -> float:
        """The prompts have one length, so that no work goes to padding."""
        ids = self._tensor(prompts)
        start = perf_counter()
        output = self._model.generate(
            ids,
            attention_mask=ids.new_ones(ids.shape),
            do_sample=False,
            min_new_tokens=max_tokens,
            max_new_tokens=max_tokens,
            pad_token_id=0,
        )
        return int(output.numel() - ids.numel()) / (perf_counter() - start)
