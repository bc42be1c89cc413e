"""Embedding and reranking: the batches, and pooling as a model's sentence-transformers files describe it."""

import json
from collections import deque
from collections.abc import Callable
from typing import Any, cast

import torch
from safetensors.torch import load_file

from serve_app.config.model import ModelSettings
from serve_app.core.engine import Capacity
from serve_app.core.request import EmbedRequest
from serve_app.engines.transformers.loop import EngineSubmission, Results
from serve_app.models.hub import model_file

Stage = Callable[[Any], Any]


def _normalize(vector: Any) -> Any:
    return torch.nn.functional.normalize(vector, dim=0)


def _weighted_mean(states: Any) -> Any:
    weights = torch.arange(1, len(states) + 1, dtype=states.dtype)
    return weights @ states / weights.sum()


# In the order in which sentence-transformers joins them: its name, its older flag, the function.
_MODES: list[tuple[str, str, Stage]] = [
    ("cls", "cls_token", lambda states: states[0]),
    ("max", "max_tokens", lambda states: states.amax(0)),
    ("mean", "mean_tokens", lambda states: states.mean(0)),
    ("mean_sqrt_len_tokens", "mean_sqrt_len_tokens", lambda states: states.sum(0) / len(states) ** 0.5),
    ("weightedmean", "weightedmean_tokens", _weighted_mean),
    ("lasttoken", "lasttoken", lambda states: states[-1]),
]


def read_stages(model: ModelSettings, *, causal: bool) -> list[Stage]:
    """The functions that, in turn, take one text's [tokens, width] states to its vector."""
    modules = _read_json(model, "modules.json")
    if modules is None:
        return [_pooling({"pooling_mode": "lasttoken" if causal else "mean"})]
    stages = []
    for module in modules:
        kind, folder = module["type"].rpartition(".")[2], module["path"]
        if kind == "Pooling":
            stages.append(_pooling(_read_json(model, f"{folder}/config.json")))
        elif kind == "Dense":
            stages.append(_dense(model, folder))
        elif kind == "Normalize":
            stages.append(_normalize)
        elif kind != "Transformer":
            raise NotImplementedError(f"its sentence-transformers module '{kind}' is not supported.")
    return stages


def _pooling(config: dict[str, Any]) -> Stage:
    by_name = {name: pool for name, _, pool in _MODES}
    names = config.get("pooling_mode") or [
        name for name, flag, _ in _MODES if config.get(f"pooling_mode_{flag}")
    ]
    pools = [by_name[name] for name in ([names] if isinstance(names, str) else names or ["mean"])]
    return lambda states: torch.cat([pool(states) for pool in pools])


def _dense(model: ModelSettings, folder: str) -> Stage:
    config = _read_json(model, f"{folder}/config.json")
    if path := model_file(model, f"{folder}/model.safetensors"):
        weights = load_file(path)
    else:
        weights = torch.load(model_file(model, f"{folder}/pytorch_model.bin"), "cpu", weights_only=True)
    weight, bias = weights["linear.weight"].float(), weights.get("linear.bias", torch.zeros(1)).float()
    activation = getattr(torch.nn, config.get("activation_function", "Tanh").rpartition(".")[2])()
    return lambda vector: activation(weight @ vector + bias)


def _read_json(model: ModelSettings, name: str) -> Any:
    path = model_file(model, name)
    return json.loads(path.read_bytes()) if path else None


class EmbeddingBatcher:
    """Each step embeds the oldest texts, as many as fit its token budget once padded."""

    kv_used_tokens = 0

    def __init__(self, network: Any, stages: list[Stage] | None, capacity: Capacity) -> None:
        self._network = network
        self._stages = stages  # None for a cross-encoder, which has its own head
        self._capacity = capacity
        self._waiting: deque[EngineSubmission] = deque()

    @property
    def idle(self) -> bool:
        return not self._waiting

    def add(self, submission: EngineSubmission) -> None:
        self._waiting.append(submission)

    def step(self) -> Results:
        if not (taken := self._take()):
            return []
        requests = [cast(EmbedRequest, submission.request) for submission in taken]
        texts = [request.prompt_ids for request in requests]
        width = max(map(len, texts))
        padding = getattr(self._network.config, "pad_token_id", None) or 0
        inputs = {
            "input_ids": [text + [padding] * (width - len(text)) for text in texts],
            "attention_mask": [[1] * len(text) + [0] * (width - len(text)) for text in texts],
        }
        if any(request.second_text_at for request in requests):
            starts = [request.second_text_at or width for request in requests]
            inputs["token_type_ids"] = [[0] * start + [1] * (width - start) for start in starts]
        with torch.inference_mode():
            device = self._network.device
            output = self._network(
                **{name: torch.tensor(rows, device=device) for name, rows in inputs.items()}
            )
            if self._stages is None:
                vectors = output.logits.float().tolist()
            else:
                vectors = list(map(self._pool, requests, output.last_hidden_state.float().cpu()))
        return list(zip(taken, vectors, strict=True))

    def _take(self) -> list[EngineSubmission]:
        self._waiting = deque(submission for submission in self._waiting if not submission.cancelled)
        taken: list[EngineSubmission] = []
        width = 0
        while self._waiting and len(taken) < self._capacity.slots:
            width = max(width, len(self._waiting[0].request.prompt_ids))
            if taken and width * (len(taken) + 1) > self._capacity.prefill_tokens:
                break
            taken.append(self._waiting.popleft())
        return taken

    def _pool(self, request: EmbedRequest, padded_states: Any) -> list[float]:
        value = padded_states[: len(request.prompt_ids)]
        for stage in self._stages or ():
            if request.normalizes or stage is not _normalize:
                value = stage(value)
        return list(value.tolist())
