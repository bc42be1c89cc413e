"""What an engine is asked to do, in token ids and images."""

from typing import Literal

from msgspec import Struct

from serve_app.core.adapters import Adapter

ANONYMOUS = "anonymous"
"""The key name of every request while API keys are off."""
NO_SEED = -1
# Dividing logits by less overflows 16-bit floats, and the likeliest token wins anyway.
GREEDY_BELOW = 1e-4


class Sampling(Struct, frozen=True, kw_only=True):
    """How tokens are chosen, with vLLM's meanings. The gateway has checked every range."""

    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 is off
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    logit_bias: dict[int, float] = {}
    min_tokens: int = 0
    ignore_eos: bool = False
    stop_token_ids: tuple[int, ...] = ()
    allowed_token_ids: tuple[int, ...] | None = None
    bad_word_ids: tuple[tuple[int, ...], ...] = ()  # the output never holds one of these runs
    logprobs: int | None = None  # how many alternatives to give beside the chosen token
    prompt_logprobs: int | None = None
    # With `logprobs`: these and the chosen token are a generated token's alternatives, not the likeliest.
    logprob_token_ids: tuple[int, ...] = ()


class Origin(Struct, frozen=True):
    """Names the work in an engine's log."""

    id: str


class Image(Struct, frozen=True, kw_only=True):
    """One image of a prompt. The prompt's ids already hold a token for each of its features."""

    data: bytes  # the file, which the gateway has decoded once
    size: tuple[int, int]  # the width and height to show it at, once it is upright
    digest: str  # of both, in hexadecimal
    marker_id: int  # the one token that the model's processor expands
    # `prompt_ids[start:end]` runs from its first feature to its last, and all features have the same id.
    start: int
    end: int


class _Work(Struct, frozen=True, kw_only=True, tag=True):
    model: str
    origin: Origin
    prompt_ids: list[int]
    cache_salt: str | None = None  # only work with the same salt shares a cached prefix
    images: tuple[Image, ...] = ()

    @property
    def prefix_ids(self) -> list[int]:
        """The prompt as a key of cached prefixes. Two images have the same tokens, and here they differ."""
        if not self.images:
            return self.prompt_ids
        ids = self.prompt_ids.copy()
        for image in self.images:
            ids[image.start : image.end] = [int(image.digest[:8], 16) >> 1] * (image.end - image.start)
        return ids

    adapter: Adapter | None = None  # only for a generation; its digest is also in the salt


class Request(_Work, frozen=True, kw_only=True):
    """One generation.

    `delivered_ids` is output that an earlier attempt made. The engine continues after it as
    if it had sampled it: it counts towards `max_tokens`, `min_tokens` and the penalties, and
    advances the grammar. It is not yielded again, and is always shorter than `max_tokens`.
    """

    max_tokens: int
    sampling: Sampling = Sampling()
    grammar: str | None = None  # a serialised llguidance grammar
    delivered_ids: list[int] = []
    # While only such requests have prompts to compute, a step takes this many of their tokens in all.
    prefill_step_tokens: int | None = None


class EmbedRequest(_Work, frozen=True, kw_only=True):
    """One text to embed, or one pair of texts to score.

    `pooled` is an embedding model's own output. `input_mean` is the plain mean of a model's
    input-embedding rows for the tokens. `score` is a cross-encoder's one logit.
    """

    method: Literal["pooled", "input_mean", "score"] = "pooled"
    normalizes: bool = True  # if false, `pooled` leaves out the model's scaling to length 1
    second_text_at: int | None = None  # where token type 1 begins, for a model that has token types


Work = Request | EmbedRequest
"""All that can be queued. Only a `Request` makes tokens; any other kind has one result."""
