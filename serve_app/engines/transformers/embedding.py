"""Batching for embedding and reranking models."""

from collections import deque
from typing import Any

import torch

from serve_app.core.engine import Capacity
from serve_app.core.request import EmbedRequest
from serve_app.engines.transformers.loop import Results, Submission
from serve_app.engines.transformers.pooling import Stage, normalize


class EmbeddingBatch:
    """Each step embeds the oldest texts, as many as fit its token budget once padded."""

    kv_used_tokens = 0

    def __init__(self, network: Any, stages: list[Stage] | None, capacity: Capacity) -> None:
        self._network = network
        self._stages = stages  # None for a cross-encoder, which has its own head
        self._capacity = capacity
        self._waiting: deque[Submission] = deque()

    @property
    def idle(self) -> bool:
        return not self._waiting

    def add(self, submission: Submission) -> None:
        self._waiting.append(submission)

    def step(self) -> Results:
        if not (works := self._take()):
            return []
        texts = [submission.request.prompt_ids for submission in works]
        width = max(map(len, texts))
        padding = getattr(self._network.config, "pad_token_id", None) or 0
        inputs = {
            "input_ids": [text + [padding] * (width - len(text)) for text in texts],
            "attention_mask": [[1] * len(text) + [0] * (width - len(text)) for text in texts],
        }
        starts = [
            submission.request.second_text_at
            for submission in works
            if isinstance(submission.request, EmbedRequest)
        ]
        if any(starts):
            inputs["token_type_ids"] = [
                [int(at >= (start or width)) for at in range(width)] for start in starts
            ]
        with torch.inference_mode():
            output = self._network(**{name: torch.tensor(rows) for name, rows in inputs.items()})
            if self._stages is None:
                return list(zip(works, output.logits.float().tolist(), strict=True))
            states = output.last_hidden_state.float()
            return [
                (submission, self._pool(submission, states[row, : len(texts[row])]))
                for row, submission in enumerate(works)
            ]

    def _take(self) -> list[Submission]:
        self._waiting = deque(submission for submission in self._waiting if not submission.cancelled)
        works: list[Submission] = []
        width = 0
        while self._waiting and len(works) < self._capacity.slots:
            width = max(width, len(self._waiting[0].request.prompt_ids))
            if works and width * (len(works) + 1) > self._capacity.prefill_tokens:
                break
            works.append(self._waiting.popleft())
        return works

    def _pool(self, submission: Submission, value: Any) -> list[float]:
        assert isinstance(submission.request, EmbedRequest)
        for stage in self._stages or ():
            if submission.request.normalizes or stage is not normalize:
                value = stage(value)
        return list(value.tolist())
