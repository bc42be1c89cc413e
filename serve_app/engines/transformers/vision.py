"""Images in the `transformers` engine. They are encoded beside the step loop, so no stream waits for that."""

import asyncio
import inspect
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from cachetools import LRUCache
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from serve_app.config.model import ModelSettings
from serve_app.core.errors import GenerationFailed
from serve_app.core.request import Image, Request
from serve_app.media.decoding import decode
from serve_app.media.layouts import Idefics3, Layout, Pixtral

_CACHED_FEATURES = 2**14
_TYPE_ARGUMENTS = ("mm_token_type_ids", "token_type_ids")


@dataclass(frozen=True)
class _Encoded:
    output: Any  # of the vision encoder
    grid: Any  # Qwen's positions follow from it
    features: int


@dataclass(frozen=True)
class ImageInputs:
    """What a model needs for one request beside its token ids."""

    images: list[tuple[Image, _Encoded]]
    type_argument: str | None
    token_types: Any  # [1, prompt]: 1 for an image's features, which Gemma lets attend to each other
    positions: Any  # [3, 1, prompt] for a model that counts rows and columns, or None

    def chunk_tokens(self, start: int, count: int) -> int:
        """An image goes through the model whole, and ends its chunk."""
        ahead = (image.end - start for image, _ in self.images if start <= image.start < start + count)
        return next(ahead, count)

    def arguments(self, start: int, end: int) -> dict[str, Any]:
        arguments: dict[str, Any] = {}
        for image, encoded in self.images:
            if start <= image.start < end:
                arguments["mm_encoder_outputs"] = {"image": encoded.output}
                if self.type_argument:
                    arguments[self.type_argument] = self.token_types[:, :end]
        if self.positions is not None:
            prompt_tokens = self.positions.shape[-1]
            first, last = max(start - prompt_tokens, 0), max(end - prompt_tokens, 0)
            reply = torch.arange(first, last, device=self.positions.device)
            following = (reply + self.positions.max() + 1).expand(3, 1, -1)
            arguments["position_ids"] = torch.cat([self.positions[..., start:end], following], -1)
        return arguments


class ImageEncoder:
    def __init__(self, network: Any, model: ModelSettings, layout: Layout) -> None:
        self.steps = 0  # the layers that it has run, since one image can take longer than a step may
        self._core, self._layout = network.base_model, layout
        self._processor = AutoImageProcessor.from_pretrained(
            model.model, revision=model.revision, trust_remote_code=model.trust_remote_code
        )
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="forebay-vision")
        self._cache: LRUCache[str, _Encoded] = LRUCache(_CACHED_FEATURES, lambda encoded: encoded.features)
        taken = inspect.signature(network.forward).parameters
        self._counts_grids = hasattr(self._core, "get_rope_index")
        self._type_argument = next((name for name in _TYPE_ARGUMENTS if name in taken), None)
        for layer in network.get_encoder(modality="image").modules():
            if isinstance(layer, torch.nn.Linear):
                layer.register_forward_hook(self._count_step)

    async def encode(self, request: Request) -> ImageInputs:
        loop = asyncio.get_running_loop()
        images = []
        for image in request.images:
            features = request.prompt_ids[image.start : image.end].count(request.prompt_ids[image.start])
            images.append((image, await loop.run_in_executor(self._thread, self._encode, image, features)))
        return await asyncio.to_thread(self._inputs, request.prompt_ids, images)

    def clear(self) -> None:
        self._cache.clear()

    def _count_step(self, *_: Any) -> None:
        self.steps += 1

    def _encode(self, image: Image, features: int) -> _Encoded:
        if (encoded := self._cache.get(image.digest)) is not None:
            return encoded
        try:
            # Transformers' Mistral 3 loses an axis when a whole batch has one feature.
            doubled = features == 1 and isinstance(self._layout, Pixtral)
            pictures = [decode(image.data, image.size)] * (1 + doubled)
            inputs = self._processor(
                [pictures] if isinstance(self._layout, Idefics3) else pictures,
                return_tensors="pt",
                **self._layout.processor_arguments(),
            ).to(self._core.device)
            inputs["pixel_values"] = inputs["pixel_values"].to(self._core.dtype)
            taken = inspect.signature(self._core.get_image_features).parameters
            with torch.inference_mode():
                given = {name: value for name, value in inputs.items() if name in taken}
                output = self._core.get_image_features(**given, return_dict=True)
            if doubled:
                output.pooler_output = output.pooler_output[:1]
        except Exception as error:  # a model's own code may fail in any way
            raise GenerationFailed(f"Encoding an image failed with {type(error).__name__}.") from error
        rows = (
            output.pooler_output if isinstance(output.pooler_output, list | tuple) else [output.pooler_output]
        )
        # In a step, a wrong count would fail every request of the batch.
        if (made := sum(part.shape[:-1].numel() for part in rows)) != features:
            raise GenerationFailed(
                f"An image gave {made} features, where the prompt has room for {features}."
            )
        output.last_hidden_state = output.hidden_states = None  # larger than the features, and never read
        encoded = _Encoded(output, inputs.get("image_grid_thw"), features)
        if features <= _CACHED_FEATURES:
            self._cache[image.digest] = encoded
        return encoded

    def _inputs(self, prompt_ids: list[int], images: list[tuple[Image, _Encoded]]) -> ImageInputs:
        ids = torch.tensor([prompt_ids], device=self._core.device)
        types = torch.zeros_like(ids)
        for image, _ in images:
            types[:, image.start : image.end] = ids[:, image.start : image.end] == prompt_ids[image.start]
        if not self._counts_grids:
            return ImageInputs(images, self._type_argument, types, None)
        grids = torch.cat([encoded.grid for _, encoded in images])
        positions, _ = self._core.get_rope_index(ids, mm_token_type_ids=types, image_grid_thw=grids)
        return ImageInputs(images, None, types, positions)
