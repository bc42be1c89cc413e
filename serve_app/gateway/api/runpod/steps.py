"""A job's stored events: one step for each yield."""

from typing import Any

from msgspec import Struct

Output = list[dict[str, Any]]


class Step(Struct, frozen=True, omit_defaults=True):
    """One yield, stored with what a later attempt needs in order to continue after it."""

    output: Output
    token_ids: dict[int, list[int]] = {}  # by choice: the ids made since the step before
    fingerprint: str = ""  # of the model whose ids these are
    prompt_ids: list[list[int]] = []  # in the first step, unless an earlier release wrote it
    image_digests: list[str] = []  # in the first step
