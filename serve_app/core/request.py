"""What an engine is asked to do, in token ids, images and sound."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, Literal, get_args, get_type_hints

from msgspec import Struct

from serve_app.core.adapters import Adapter

ANONYMOUS = "anonymous"
"""The key name of every request while API keys are off."""
NO_SEED = -1
# Dividing logits by less overflows 16-bit floats, and the likeliest token wins anyway.
GREEDY_BELOW = 1e-4
_INT32_MAX = 2**31 - 1
SAMPLE_RATE = 16_000
AUDIO_BYTES_PER_S = 2 * SAMPLE_RATE
AUDIO_TOKENS_PER_S = 50  # the positions of Whisper's encoder


@dataclass(frozen=True)
class Option:
    """Makes a field of `Sampling` one that clients set under that name. All that is known of it is here."""

    meaning: str  # for the API's schema and the configuration page
    low: float | None = None  # the range of a number, or of a map's values
    high: float | None = None
    _: KW_ONLY
    most_tokens: int = 0  # above 0, it holds up to so many token ids, as a tuple or as a map's keys
    model_default: bool = False  # `sampling_defaults` and `generation_config.json` can set it
    with_beams: Literal["refused", "ignored", "applied"] = "refused"


class Sampling(Struct, frozen=True, kw_only=True):
    """How tokens are chosen, with vLLM's names and meanings. A field's default must have no effect.

    On a GPU, vLLM keeps token ids in tables of a fixed size, and an overflow stops the engine.
    """

    temperature: Annotated[float, Option("0 is greedy.", 0, 2, model_default=True, with_beams="ignored")] = (
        1.0
    )
    top_p: Annotated[float, Option("1 is off.", 0, 1, model_default=True, with_beams="ignored")] = 1.0
    top_k: Annotated[
        int, Option("-1 and 0 are off.", -1, _INT32_MAX, model_default=True, with_beams="ignored")
    ] = 0
    min_p: Annotated[float, Option("0 is off.", 0, 1, model_default=True, with_beams="ignored")] = 0.0
    presence_penalty: Annotated[float, Option("0 is off.", -2, 2, model_default=True)] = 0.0
    frequency_penalty: Annotated[float, Option("0 is off.", -2, 2, model_default=True)] = 0.0
    repetition_penalty: Annotated[float, Option("1 is off.", 0.01, 100, model_default=True)] = 1.0
    seed: Annotated[int | None, Option("-1 is none.", -(2**63), 2**63 - 1, with_beams="ignored")] = None
    logit_bias: Annotated[
        dict[int, float], Option("From token id to what is added to its logit.", -100, 100, most_tokens=1024)
    ] = {}
    min_tokens: Annotated[int, Option("The reply does not end before so many tokens.", 0, _INT32_MAX)] = 0
    ignore_eos: Annotated[bool, Option("Go on after the model's end token.", with_beams="applied")] = False
    stop_token_ids: Annotated[  # vLLM's table has 128, which include the model's own
        tuple[int, ...], Option("More tokens that end the reply.", most_tokens=100, with_beams="applied")
    ] = ()
    allowed_token_ids: Annotated[
        tuple[int, ...] | None, Option("The only tokens that the reply may hold.", most_tokens=1024)
    ] = None
    # Each API format asks for the rest in a way of its own.
    bad_word_ids: tuple[tuple[int, ...], ...] = ()  # the output never holds one of these runs
    logprobs: int | None = None  # how many alternatives to give beside the chosen token
    prompt_logprobs: int | None = None
    # With `logprobs`: these and the chosen token are a generated token's alternatives, not the likeliest.
    logprob_token_ids: tuple[int, ...] = ()

    def options_in_use(self) -> dict[str, Any]:
        """Those that differ from their defaults."""
        return {name: value for name in OPTIONS if (value := getattr(self, name)) != getattr(PLAIN, name)}


PLAIN = Sampling()
OPTION_TYPES: dict[str, Any] = get_type_hints(Sampling)
OPTIONS: dict[str, Option] = {
    name: get_args(hint)[1]
    for name, hint in get_type_hints(Sampling, include_extras=True).items()
    if hint != OPTION_TYPES[name]
}


class Image(Struct, frozen=True, kw_only=True):
    """One image of a prompt. The prompt's ids already hold a token for each of its features."""

    data: bytes  # the file, which the gateway has decoded once
    size: tuple[int, int]  # the width and height to show it at, once it is upright
    digest: str  # of the file and the size, in hexadecimal
    marker_id: int  # the one token that the model's processor expands
    # `prompt_ids[start:end]` runs from its first feature to its last, and all features have the same id.
    start: int
    end: int


class _Work(Struct, frozen=True, kw_only=True, tag=True):
    model: str
    id: str = ""  # of the client's request, for an engine's log
    prompt_ids: list[int]
    block_hashes: tuple[int, ...] = ()  # of the prompt's first blocks, if the gateway has them already
    cache_salt: str | None = None  # only work with the same salt shares a cached prefix
    images: tuple[Image, ...] = ()
    adapter: Adapter | None = None  # only for a generation; its digest is also in the salt

    @property
    def input_tokens(self) -> int:
        """What its key is charged for reading it."""
        return len(self.prompt_ids)

    @property
    def prefix_ids(self) -> list[int]:
        """The prompt as a cache key. All images have the same tokens, but here they differ."""
        if not self.images:
            return self.prompt_ids
        ids = self.prompt_ids.copy()
        for image in self.images:
            ids[image.start : image.end] = [int(image.digest[:8], 16) >> 1] * (image.end - image.start)
        return ids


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
    audio: bytes = b""  # for a speech model: up to 30 s of mono 16-bit samples; with none, it hears silence
    # While only such requests have prompts to compute, a step takes this many of their tokens in all.
    prefill_step_tokens: int | None = None

    @property
    def input_tokens(self) -> int:
        return len(self.audio) * AUDIO_TOKENS_PER_S // AUDIO_BYTES_PER_S or len(self.prompt_ids)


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
