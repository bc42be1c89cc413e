"""A prompt with images, in vLLM's terms. Importing this module imports vLLM."""

import asyncio
import time
from typing import Any

import torch
from vllm.multimodal.inputs import PlaceholderRange

from serve_app.core.errors import GenerationFailed
from serve_app.core.request import Image, Request
from serve_app.media.decoding import decode


class ImagePrompts:
    """vLLM's processor sees only a marker for each image, and the model then runs on the gateway's own ids.

    So the gateway's count is the engine's, and a marker that a migrating reply holds stays a plain token.
    """

    def __init__(self, renderer: Any) -> None:
        self._renderer = renderer
        # The processor has one thread. Requests that wait for it hold their files, not their pixels.
        self._turns = asyncio.Semaphore(2)

    async def prompt_of(self, request: Request) -> Any:
        images = request.images
        async with self._turns:
            pictures = await asyncio.to_thread(lambda: [decode(image.data, image.size) for image in images])
            markers = {
                "prompt_token_ids": [image.marker_id for image in images],
                "multi_modal_data": {"image": pictures},
                "multi_modal_uuids": {"image": [image.digest for image in images]},
                "cache_salt": request.cache_salt,
            }
            # The usual cache assumes that the engine gets all that is processed. A cancel would break that.
            prompt = await self._renderer.process_for_engine_async(markers, time.time(), skip_mm_cache=True)
        theirs, ours = prompt["mm_placeholders"]["image"], [_span(request, image) for image in images]
        for made, span in zip(theirs, ours, strict=True):
            # Inside the engine, a wrong count would stop it.
            if made.get_num_embeds() != span.get_num_embeds():
                raise GenerationFailed(
                    f"An image gave {made.get_num_embeds()} features, where the prompt has room for "
                    f"{span.get_num_embeds()}. Check the model's vllm.mm_processor_kwargs."
                )
        ids = request.prompt_ids + request.delivered_ids
        return {**prompt, "prompt_token_ids": ids, "mm_placeholders": {"image": ours}}


def _span(request: Request, image: Image) -> Any:
    ids = torch.tensor(request.prompt_ids[image.start : image.end])
    is_feature = ids == ids[0]
    return PlaceholderRange(image.start, len(ids), None if is_feature.all() else is_feature)
