"""A prompt with sound, in vLLM's terms."""

from typing import Any

import numpy as np

from serve_app.core.request import SAMPLE_RATE, Request


async def audio_prompt(renderer: Any, request: Request) -> Any:
    ids = request.prompt_ids + request.delivered_ids
    samples = np.frombuffer(request.audio or bytes(SAMPLE_RATE), np.int16) / np.float32(2**15)
    sound = {"prompt_token_ids": [0], "multi_modal_data": {"audio": (samples, SAMPLE_RATE)}}
    given = {"encoder_prompt": sound, "decoder_prompt": {"prompt_token_ids": ids[:1]}}
    (prompt,) = await renderer.render_cmpl_async([given], skip_mm_cache=True)
    # vLLM puts Whisper's start token first, where a client's prompt must come before it.
    prompt["decoder_prompt"]["prompt_token_ids"] = ids
    return prompt
