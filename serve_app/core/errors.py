"""Every failure that Forebay reports. Only the API layer maps them to HTTP statuses."""


class ForebayError(Exception):
    """A failure whose message is safe to show: it never quotes a prompt or a key."""

    code = "internal_error"
    should_retry = True  # False where the same request would fail again, though its status suggests otherwise


class InvalidRequest(ForebayError):
    """The client's mistake. `param` names the field at fault."""

    code = "invalid_request"

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class ContextExceeded(InvalidRequest):
    code = "context_length_exceeded"


class TooManyImages(InvalidRequest):
    """By count, bytes or pixels in all, so that a shorter conversation may pass."""


class FetchInterrupted(InvalidRequest):
    """The host of a request's image did not answer, or answered that it is in trouble."""


class AdapterRefused(InvalidRequest):
    code = "adapter_refused"


class BodyTooLarge(InvalidRequest):
    code = "body_too_large"


class NotFound(ForebayError):
    code = "not_found"


class ModelNotFound(NotFound):
    code = "model_not_found"


class Unauthorized(ForebayError):
    code = "invalid_api_key"


class Forbidden(ForebayError):
    code = "forbidden"


class Conflict(ForebayError):
    code = "conflict"


class TryLater(ForebayError):
    """A refusal that the same request can outlive."""

    def __init__(self, message: str, retry_after_s: float = 1.0) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s


class QueueFull(TryLater):
    code = "queue_full"


class RateLimited(TryLater):
    code = "rate_limit_exceeded"


class InsufficientQuota(TryLater):
    """A key has used a budget. `retry_after_s` is when that starts again."""

    code = "insufficient_quota"
    should_retry = False


class Unavailable(TryLater):
    code = "unavailable"


class QueueTimeout(Unavailable):
    code = "queue_timeout"


class ModelReplaced(Unavailable):
    """An update has changed or removed the request's model.

    If this gateway is outdated too, a newer one may be waited for, for `patience_s`.
    """

    def __init__(self, message: str, model: str = "", patience_s: float | None = None) -> None:
        super().__init__(message)
        self.model, self.patience_s = model, patience_s


class SwitchedOff(Unavailable):
    """A feature that stays off until the operator changes the config."""

    should_retry = False


class GenerationFailed(ForebayError):
    """This request cannot go on, here or on any other replica."""

    code = "generation_failed"
    should_retry = False


class TransientFailure(GenerationFailed):
    """This request cannot go on, but the same one may succeed if it is sent again."""

    should_retry = True


class NotANumber(GenerationFailed):
    def __init__(self) -> None:
        super().__init__(
            "The model's output is not a finite number, as happens when float16 overflows. "
            "Serve it with 'dtype: bfloat16' or 'dtype: float32'."
        )


class EngineDied(ForebayError):
    """The engine can serve nobody any more. Its requests may continue elsewhere."""

    code = "engine_died"


class ConfigError(ForebayError):
    """A setting that cannot work. The message names the key and how to mend it."""

    code = "invalid_config"


class StartFailed(ForebayError):
    """A model could not be loaded. The message names the cause and the remedy."""

    code = "start_failed"
