"""What a client saw of one streamed request."""

from array import array
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal

Outcome = Literal[
    "open",  # still streaming
    "ok",
    "refused",  # 429 or 503
    "failed",  # any other status, an error frame, or no connection
    "cut",  # ended with neither [DONE] nor an error
    "hung",  # gave no text for too long
    "left",  # this client hung up
]


@dataclass(slots=True)
class Reply:
    """Times are `time.perf_counter()`. A frame is an event with text, and may hold several tokens."""

    sent_at: float
    ended_at: float = 0.0
    outcome: Outcome = "open"
    status: int = 0
    error: str = ""
    retry_after: str | None = None
    usage_tokens: int | None = None
    prompt_tokens: int | None = None
    cached_tokens: int | None = None  # of the prompt, if the server says
    frame_times: "array[float]" = field(default_factory=lambda: array("d"))
    frame_texts: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.frame_texts)

    @property
    def tokens(self) -> int:
        """The server's own count. Without one, a frame counts as a token."""
        return len(self.frame_times) if self.usage_tokens is None else self.usage_tokens

    @property
    def first_token_s(self) -> float:
        return self.frame_times[0] - self.sent_at if self.frame_times else float("inf")

    @property
    def gaps_s(self) -> list[float]:
        return [later - earlier for earlier, later in pairwise(self.frame_times)]

    @property
    def mean_token_s(self) -> float:
        """The mean time between tokens after the first."""
        if not self.frame_times or self.tokens < 2:
            return 0.0
        return (self.frame_times[-1] - self.frame_times[0]) / (self.tokens - 1)
