"""Repairs to the sampler of the V1 model runner, which vLLM 0.36 no longer has."""

from collections import Counter
from typing import Any

import torch
from vllm.v1.sample.logits_processor import AdapterLogitsProcessor
from vllm.v1.sample.sampler import Sampler

from serve_app.engines.vllm.hooks.scheduler import penalised_count


class DeliveredPenalties(AdapterLogitsProcessor):  # type: ignore[misc]
    """That runner starts every new request with no output, whatever the scheduler tells it."""

    def is_argmax_invariant(self) -> bool:
        return False

    def new_req_logits_processor(self, params: Any) -> Any:
        if not (count := penalised_count(params)):
            return None
        counts: Counter[int] = Counter()

        def penalise(prompt_ids: list[int], output_ids: list[int], logits: Any) -> Any:
            if not counts:
                counts.update(prompt_ids[-count:])
            repeated = set(output_ids)  # vLLM itself charges these for their presence
            owed = [
                params.frequency_penalty * times + params.presence_penalty * (token_id not in repeated)
                for token_id, times in counts.items()
            ]
            ids, scores, penalty = list(counts), logits[list(counts)], params.repetition_penalty
            # These belong after the repetition penalty, which vLLM applies next: apply, subtract, undo.
            scores = torch.where(scores > 0, scores / penalty, scores * penalty) - scores.new_tensor(owed)
            logits[ids] = torch.where(scores > 0, scores * penalty, scores / penalty)
            for *start, last in params.bad_words_token_ids or ():
                # vLLM itself sees a word that lies wholly in this attempt's output.
                if (
                    0 < (earlier := len(start) - len(output_ids)) <= count
                    and prompt_ids[-earlier:] + list(output_ids) == start
                ):
                    logits[last] = -torch.inf
            return logits

        return penalise


def keep_neighbours_alternatives() -> None:
    """One request with `logprob_token_ids` takes the likeliest alternatives from the rest of its batch."""
    forward, gather = Sampler.forward, Sampler.gather_specific_token_logprobs

    def noting_width(sampler: Any, logits: Any, sampling_metadata: Any, *args: Any, **options: Any) -> Any:
        if sampling_metadata.logprob_token_ids:
            sampler.alternatives = sampling_metadata.max_num_logprobs or 0
        return forward(sampler, logits, sampling_metadata, *args, **options)

    def for_every_row(sampler: Any, logprobs: Any, listed: dict[int, list[int]], sampled: Any) -> Any:
        likeliest = logprobs.topk(sampler.alternatives).indices.tolist() if sampler.alternatives else ()
        return gather(sampler, logprobs, dict(enumerate(likeliest)) | listed, sampled)

    Sampler.forward, Sampler.gather_specific_token_logprobs = noting_width, for_every_row
