"""Running one step's chunks through Whisper."""

from typing import Any

import numpy as np
import torch
from transformers import WhisperFeatureExtractor

from serve_app.core.request import SAMPLE_RATE
from serve_app.engines.transformers.generation import StepChunk
from serve_app.engines.transformers.sampler import Logits


class SpeechForward:
    """A sequence's first chunk runs the encoder. Each has its own decoder pass, and all share the head."""

    def __init__(self, network: Any) -> None:
        self._network = network
        self._extractor: Any = WhisperFeatureExtractor(feature_size=network.config.num_mel_bins)

    def __call__(self, chunks: list[StepChunk]) -> list[Logits]:
        with torch.inference_mode():
            logits = self._network.proj_out(torch.cat([self._states(chunk) for chunk in chunks]))
            return [part.numpy() for part in logits.float().cpu().split([it.logit_rows for it in chunks])]

    def _states(self, chunk: StepChunk) -> Any:
        network, cache = self._network, chunk.cache
        if not cache:
            samples = np.frombuffer(chunk.audio or bytes(2), np.int16) / np.float32(2**15)
            sound = self._extractor(samples, sampling_rate=SAMPLE_RATE, return_tensors="pt")
            features = sound.input_features.to(network.device, network.dtype)
            cache["encoder_hidden_states"] = network.model.encoder(features).last_hidden_state
        ids = torch.tensor([chunk.token_ids], device=network.device)
        output = network.model.decoder(input_ids=ids, use_cache=True, **cache)
        cache["past_key_values"] = output.past_key_values
        return output.last_hidden_state[0, -chunk.logit_rows :]
