"""What one gateway has placed on one replica: the only home of its attempts."""

from dataclasses import dataclass
from itertools import islice
from time import monotonic

from serve_app.gateway.scheduler.request_state import RequestState
from serve_app.policy.capacity import PREFILL_STEPS, Need
from serve_app.policy.prefixes import PrefixIndex, PrefixMemory, SharedPrefixes, keys_with_reply, tokens_in
from serve_app.policy.routing import Candidate
from serve_app.protocol.messages import Report, Turn

_LOAD_SAVING = 0.75  # of a prompt's prefill, when it comes from the shared cache instead


@dataclass(slots=True, eq=False)
class Attempt:
    request: RequestState
    need: Need
    first_token: int  # how much output the request had before
    accepted_s: float = 0.0  # Unix time; 0 until the replica accepts it
    prefilled: bool = False
    joined_s: float = 0.0  # its placement's `_each_s` when it was sent


class Placement:
    """Only its `Dispatcher` writes it."""

    def __init__(self, report: Report, bit: int, prefixes: PrefixIndex, shared: PrefixMemory | None) -> None:
        self.id, self.capacity = report.replica_id, report.capacity
        self.gpu, self.precision, self._gpus = report.gpu, report.precision, report.gpus
        self.reply_tokens: float | None = None  # that it still has time for, once its node has notice
        self.bit = bit  # stands for it in sets of replicas
        self.attempts: dict[int, Attempt] = {}
        self.unanswered = 0  # attempts that it has neither accepted nor refused yet
        self.cached = PrefixMemory(prefixes, bit, self.capacity.remembered_tokens)
        self._shared = shared  # what it can load, whichever replica computed it
        self._held = SharedPrefixes()  # of the attempts that run
        # The replica's time is split equally among the requests on it. This is one's part since the start.
        self._each_s, self._split_at_s, self._of_other_gateways = 0.0, 0.0, 0
        self.hear(report)

    def hear(self, report: Report) -> None:
        self.free, self.kv_held_tokens, self.adapters = report.free, report.kv_held_tokens, report.adapters
        if (
            others := max(report.running - len(self.attempts) + self.unanswered, 0)
        ) != self._of_other_gateways:
            self._split_time()
            self._of_other_gateways = others
        for turn in report.turns:
            if isinstance(turn, Turn):
                self._remember(turn.prefix_keys)
        if not self.unanswered:
            return
        # The report cannot know of attempts that are still on their way.
        sent = (each for each in reversed(self.attempts.values()) if not each.accepted_s)
        for attempt in islice(sent, self.unanswered):
            self._reserve(attempt)

    def need_of(self, request: RequestState) -> Need:
        keys = request.prefix_keys
        cached_tokens = tokens_in(self.cached.keys, keys)
        need = request.need(cached_tokens, cached_tokens and tokens_in(self._held.keys, keys), self.capacity)
        if self._shared and (loaded_tokens := tokens_in(self._shared.keys, keys) - cached_tokens) > 0:
            spared_tokens = int(_LOAD_SAVING * loaded_tokens)
            return need._replace(
                prefill_tokens=need.prefill_tokens - spared_tokens, spared_tokens=spared_tokens
            )
        return need

    def may_take(self, request: RequestState) -> bool:
        """Whether or not it has room."""
        in_time = self.reply_tokens is None or request.left_tokens < self.reply_tokens
        return in_time and request.precision in (None, self.precision)

    def candidate(self, request: RequestState) -> Candidate | None:
        free = self.free
        if free.slots <= 0 or not self.may_take(request) or not free.fits(need := self.need_of(request)):
            return None
        if (adapter := request.work.adapter) and not (self.adapters and self.adapters.fits(adapter.digest)):
            return None
        return self.as_candidate(request, need)

    def as_candidate(self, request: RequestState, need: Need) -> Candidate:
        """Whether or not the request fits."""
        free = self.free
        running = (free.for_preemptible() if need.preemptible else free).running
        cached_tokens = request.tokens - need.prefill_tokens
        pending_tokens = PREFILL_STEPS * self.capacity.prefill_tokens - free.prefill_tokens
        return Candidate(self.id, running, self.capacity.slots, cached_tokens, pending_tokens, need)

    def add(self, attempt: Attempt) -> None:
        attempt.joined_s = self._split_time()
        self.attempts[attempt.request.attempt] = attempt
        self.unanswered += 1
        self._reserve(attempt)

    def accept(self, attempt: Attempt, unix_s: float) -> None:
        attempt.accepted_s = unix_s
        self.unanswered -= 1
        if self.capacity.prefix_cache and (keys := attempt.request.prefix_keys):
            self._remember(keys)
            self._held.count(keys, 1)

    def remember_reply(self, request: RequestState) -> None:
        """The next turn of a conversation starts with it."""
        if self.capacity.prefix_cache:
            keys = keys_with_reply(request.work, request.prefix_keys, request.output_ids)
            if len(keys) > len(request.prefix_keys):
                self._remember(keys)

    def pop(self, number: int) -> Attempt:
        each_s, attempt = self._split_time(), self.attempts.pop(number)
        if not attempt.accepted_s:
            self.unanswered -= 1
            return attempt
        attempt.request.ticket.gpu_s += (each_s - attempt.joined_s) * self._gpus
        if self.capacity.prefix_cache:
            self._held.count(attempt.request.prefix_keys, -1)
        return attempt

    def _remember(self, keys: list[int]) -> None:
        self.cached.remember(keys)
        if self._shared:
            self._shared.remember(keys)

    def _split_time(self) -> float:
        """Call it before the number of requests changes."""
        now_s = monotonic()
        if self.attempts:
            self._each_s += (now_s - self._split_at_s) / (len(self.attempts) + self._of_other_gateways)
        self._split_at_s = now_s
        return self._each_s

    def _reserve(self, attempt: Attempt) -> None:
        self.free = self.free.after(attempt.need)
        if self.adapters and (adapter := attempt.request.work.adapter):
            self.adapters = self.adapters.after(adapter.digest)
