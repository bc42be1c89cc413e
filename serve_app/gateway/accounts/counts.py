"""What the ledger counts of a request, and what that costs."""

from typing import NamedTuple

from serve_app.config.live import Price

Amount = tuple[float, float]
"""Tokens, and their cost."""


class Counts(NamedTuple):
    """What a client is told in `usage`. Stored rows go by position, so a new field comes last."""

    requests: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0  # among the input
    output_tokens: int = 0
    audio_seconds: int = 0

    def amount(self, price: Price | None) -> Amount:
        tokens = self.input_tokens + self.output_tokens
        if price is None:
            return tokens, 0
        cost = (self.input_tokens - self.cached_tokens) * price.input + self.output_tokens * price.output
        cost += self.cached_tokens * (price.input if price.cached_input is None else price.cached_input)
        return tokens, cost / 1e6 + self.audio_seconds / 60 * price.minute


NOTHING = Counts()
FIGURES = ("errors", "gpu_seconds", "cost", *Counts._fields)
"""Of one row of the ledger."""
