"""What `AsyncLLM` reports, in Forebay's terms. Importing this module does not import vLLM."""

import math
from collections.abc import Mapping
from operator import itemgetter
from typing import Any

from serve_app.core.errors import EngineDied, GenerationFailed, NotANumber, TransientFailure
from serve_app.core.events import Event, Finish, Logprob, Result, Vector
from serve_app.core.request import Request, Work

DIED = "vLLM's engine process has stopped."
_LOWEST_LOGPROB = -9999.0  # JSON has no infinity


class Progress:
    """How the engine core is doing."""

    def __init__(self, context_tokens: int) -> None:
        self.steps = self.prefix_queried_tokens = self.prefix_hit_tokens = 0
        self.loaded_tokens = self.preemptions = self.draft_tokens = self.accepted_draft_tokens = 0
        self.kv_share = 0.0
        self.stopped = False
        self._context_tokens, self._silent_steps = context_tokens, 0

    def record(self, stats: Any, *, has_output: bool) -> None:
        """An engine that can schedule nothing still steps, a thousand times a second. That is no progress.

        A part of a long prompt gives no output either. But its request is running, and it takes more KV
        cache, or else (with a sliding window or a recurrent state) ends within a step for each token.
        """
        moved, running = has_output, False
        if stats is not None:
            running = stats.num_running_reqs > 0
            moved |= running and stats.kv_cache_usage > self.kv_share
            self.kv_share = stats.kv_cache_usage
            self._count(stats)
        self._silent_steps = 0 if moved else self._silent_steps + running
        self.steps += moved or (running and self._silent_steps <= self._context_tokens)

    def _count(self, stats: Any) -> None:
        prefixes = stats.prefix_cache_stats
        self.prefix_queried_tokens += prefixes.queries
        self.prefix_hit_tokens += prefixes.hits
        # vLLM 0.32 tells of a preempted request only as it resumes.
        self.preemptions += getattr(stats, "num_preempted_reqs", prefixes.preempted_requests)
        if tier := stats.connector_prefix_cache_stats:
            self.loaded_tokens += tier.hits
        if drafts := stats.spec_decoding_stats:
            self.draft_tokens += drafts.num_draft_tokens
            self.accepted_draft_tokens += drafts.num_accepted_tokens

    def finish_of(self, reason: str, work: Work) -> Finish:
        if reason == "stop" or reason == "length":
            return "stop" if reason == "stop" else "length"
        if reason == "abort":
            # Nobody listens to what Forebay aborts. So the engine core is shutting down, as on SIGTERM.
            self.stopped = True
            raise EngineDied(DIED)
        if work.images:
            raise TransientFailure("vLLM failed, as it does when its cache has lost an image. Try again.")
        if isinstance(work, Request) and work.grammar is not None:
            raise GenerationFailed("The constraint does not compile, or became too complex to follow.")
        raise GenerationFailed(f"vLLM ended the request with '{reason}'.")

    def result_of(self, output: Any, work: Work, *, first: bool) -> Result:
        """`output` is what `AsyncLLM.generate` or `encode` yielded."""
        if not isinstance(work, Request):
            if output.error or not output.outputs.data.numel():
                self.finish_of("error" if output.error else "abort", work)
            return Vector(output.outputs.data.reshape(-1).tolist())
        (made,), sampling = output.outputs, work.sampling
        event = Event(list(made.token_ids), made.finish_reason and self.finish_of(made.finish_reason, work))
        if sampling.logprobs is not None:
            wanted = None if sampling.logprob_token_ids else sampling.logprobs
            event.logprobs = [_logprob(row, wanted) for row in made.logprobs or ()]
        if first and not work.delivered_ids:
            event.cached_tokens = output.num_cached_tokens or 0
            if sampling.prompt_logprobs is not None:
                rows = output.prompt_logprobs[1:]
                event.prompt_logprobs = [_logprob(row, sampling.prompt_logprobs) for row in rows]
        return event


def logprob_of(row: dict[int, float], rank: int, alternatives: int | None) -> Logprob:
    """A row has the token itself first. With no number of `alternatives`, the rest are listed tokens."""
    if not sum(row.values()) < math.inf:
        raise NotANumber
    own = max(_LOWEST_LOGPROB, next(iter(row.values())))
    ranked = sorted(row.items(), key=itemgetter(1), reverse=True)
    if alternatives is None:  # vLLM gives a listed token its place in the list as its rank
        return Logprob(own, [(token_id, max(_LOWEST_LOGPROB, logprob)) for token_id, logprob in ranked])
    return Logprob(own, [pair for pair in ranked[:alternatives] if pair[1] > _LOWEST_LOGPROB], rank)


def _logprob(row: Mapping[int, Any], alternatives: int | None) -> Logprob:
    rank = next(iter(row.values())).rank
    return logprob_of({token_id: entry.logprob for token_id, entry in row.items()}, rank, alternatives)
