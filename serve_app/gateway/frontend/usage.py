"""Counting what a run hands to its client, so that the counters equal the replies' usage."""

from collections.abc import Sequence
from time import monotonic, time

from serve_app.core.backend import Ticket
from serve_app.gateway.frontend.task import Delta
from serve_app.metrics.recorder import Counter, Family, Recorder


class Series:
    """The metrics of one model and key, looked up once: a lookup costs more than a count.

    An adapter's tokens count for its base model, and once more under its own name.
    """

    def __init__(self, recorder: Recorder, model: str, key_name: str, adapter: str | None = None) -> None:
        def counters(kind: str, total: Family[Counter]) -> tuple[Counter, ...]:
            own = [recorder.adapter_tokens.labels(model, adapter, kind)] if adapter else []
            return total.labels(model), recorder.key_tokens.labels(model, key_name, kind), *own

        self._prompt = counters("prompt", recorder.prompt_tokens)
        self._requests = recorder.adapter_requests.labels(model, adapter) if adapter else None
        self.generated = counters("generated", recorder.generated_tokens)
        self.time_to_first_token = recorder.time_to_first_token.labels(model)
        self.inter_token = recorder.inter_token.labels(model)

    def count_prompt(self, tokens: int, ticket: Ticket) -> None:
        for counter in self._prompt:
            counter.inc(tokens)
        if self._requests is not None:
            self._requests.inc()
        if ticket.trail is not None:
            ticket.trail.prompt_tokens += tokens


class UsageMeter:
    """Counts the prompt with the first delta, so a refused request counts nothing.

    What an earlier run of the task delivered was counted then, and so was its prompt.
    """

    def __init__(
        self, series: Series, ticket: Ticket, arrived: float, prompt_tokens: int, replayed: Sequence[int]
    ) -> None:
        self.total_tokens = 0
        self.cached_tokens = [0] * len(replayed)  # of each choice's prompt
        self._series, self._ticket, self._trail = series, ticket, ticket.trail
        # Preemptible work waits by design, and would hide how live requests fare.
        self._timed, self._arrived = ticket.urgency == "live", arrived
        self._prompt_tokens = 0 if any(replayed) else prompt_tokens
        self._replayed = list(replayed)
        self._last_token_at = [0.0] * len(replayed)

    def record(self, delta: Delta) -> None:
        series, index, tokens = self._series, delta.index, len(delta.token_ids)
        if delta.cached_tokens:
            self.cached_tokens[index] += delta.cached_tokens
        if self._replayed[index] > 0:
            self._replayed[index] -= tokens
            return
        now = monotonic()
        if self._prompt_tokens:
            series.count_prompt(self._prompt_tokens, self._ticket)
            self.total_tokens += self._prompt_tokens
            self._prompt_tokens = 0
            if tokens and self._timed:
                series.time_to_first_token.observe(now - self._arrived)
        if tokens:
            self.total_tokens += tokens
            for counter in series.generated:
                counter.inc(tokens)
            if (trail := self._trail) is not None:
                trail.generated_tokens += tokens
                trail.first_token_s = trail.first_token_s or time()
            if (last := self._last_token_at[index]) and self._timed:
                series.inter_token.observe((now - last) / tokens)
            self._last_token_at[index] = now
