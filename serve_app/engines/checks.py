"""The last checks before a request or an adapter reaches a model."""

from collections.abc import Container
from functools import cache
from itertools import chain
from typing import Annotated, Any

import msgspec

from serve_app.config.model import ModelSettings
from serve_app.core.errors import ContextExceeded, InvalidRequest
from serve_app.core.request import EmbedRequest, Request, Sampling

ASLEEP = "The engine was given work while it slept."
BUSY = "The engine was told to sleep while it held work."

_TASKS = {"pooled": "embed", "score": "rerank"}
_ROWS_AT_ONCE = 4096


def check_task(request: Request | EmbedRequest, model: ModelSettings) -> None:
    if isinstance(request, Request):
        needed = "transcribe" if request.audio or model.task == "transcribe" else "generate"
    else:
        needed = _TASKS.get(request.method, model.task)
    if model.task != needed:
        raise InvalidRequest(
            f"'{model.name}' is served with 'task: {model.task}', not 'task: {needed}'.", "model"
        )
    if isinstance(request, Request) and request.grammar is not None and not model.spec.constraints:
        raise InvalidRequest(f"The {model.engine} engine of '{model.name}' cannot constrain a reply.")


def check_options(sampling: Sampling, applied: Container[str], engine: str) -> None:
    """A sampling option that an engine does not know must not pass in silence."""
    for name in sampling.options_in_use():
        if name not in applied:
            raise InvalidRequest(f"The {engine} engine cannot apply '{name}'. Leave it out.", name)


def check_request(request: Request | EmbedRequest, *, vocab_size: int, context_tokens: int) -> None:
    """One id out of range would fail its whole batch."""
    if not request.prompt_ids:
        raise InvalidRequest("The prompt has no tokens.", "prompt")
    others, tokens = list[int](), len(request.prompt_ids)
    if isinstance(request, Request):
        sampling = request.sampling
        others += chain(request.delivered_ids, sampling.logit_bias, sampling.stop_token_ids)
        others += chain(sampling.allowed_token_ids or (), sampling.logprob_token_ids, *sampling.bad_word_ids)
        tokens += request.max_tokens
    try:  # four times as fast as `min` and `max`, and every stream waits meanwhile
        msgspec.convert([request.prompt_ids, others], _lists_of_ids(vocab_size))
    except msgspec.ValidationError:
        raise InvalidRequest(
            f"A token id is outside the model's vocabulary, 0 to {vocab_size - 1}."
        ) from None
    if tokens > context_tokens:
        raise ContextExceeded(
            f"The request needs {tokens} tokens, and the model's context holds {context_tokens}. "
            f"Cut {tokens - context_tokens} tokens."
        )


@cache
def _lists_of_ids(vocab_size: int) -> Any:
    return list[list[Annotated[int, msgspec.Meta(ge=0, lt=vocab_size)]]]


def why_not_frozen(name: str, saved: Any, own: Any) -> str | None:
    """PEFT saves a copy of a base weight beside an embedding's update, and loads it in the model's place.

    Takes tensors. Either may have been rounded to 16 bits.
    """
    pairs = zip(saved.split(_ROWS_AT_ONCE), own.split(_ROWS_AT_ONCE), strict=False)
    if saved.shape == own.shape and all(
        theirs.float().allclose(ours.cpu().float(), rtol=2**-7, atol=1e-6) for theirs, ours in pairs
    ):
        return None
    return f"it brings its own weights for '{name}', which differ from the model's. Merge it into the model."
