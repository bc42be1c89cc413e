"""What happened to one client request, for the access log and traces."""

from contextvars import ContextVar

from msgspec import Struct

_MAX_ATTEMPTS = 256


class AttemptRecord(Struct):
    """One generation's stay on one replica. Times are Unix seconds.

    `outcome` is `finished`, `failed` or `cancelled`, or why the request migrated: `died`,
    `frozen`, `stalled`, `drained`, `dropped` or `yielded`.
    """

    replica_id: str
    start_s: float
    end_s: float
    outcome: str


class Trail(Struct):
    """The frontend writes the tokens, and the scheduler the rest, by the time the streams close."""

    prompt_tokens: int = 0
    generated_tokens: int = 0
    first_token_s: float | None = None  # Unix time
    queue_s: float = 0.0  # the longest that one of its generations waited for its first replica
    migrations: int = 0
    attempts: list[AttemptRecord] = []  # in the order that they ended

    def add(self, attempt: AttemptRecord) -> None:
        self.migrations += attempt.outcome not in ("finished", "failed", "cancelled")
        if len(self.attempts) < _MAX_ATTEMPTS:
            self.attempts.append(attempt)


class FinishedRequest(Struct):
    """One HTTP request, as the access log and traces get it. Times are Unix seconds."""

    id: str
    client_id: str | None  # its X-Request-Id
    method: str
    start_s: float
    trail: Trail
    end_s: float = 0.0
    route: str = ""
    status: int = 0
    outcome: str = ""
    key_name: str | None = None
    model: str | None = None


current_trail: ContextVar[Trail | None] = ContextVar("trail", default=None)
"""The trail of the HTTP request being served, while the access log or tracing is on."""
