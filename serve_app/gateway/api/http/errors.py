"""The one table from error to HTTP status, and the error bodies that several API formats share."""

import logging
import math
from collections.abc import Callable

from msgspec import Struct
from msgspec.json import encode
from starlette.responses import Response

from serve_app.core import errors
from serve_app.core.errors import ForebayError

logger = logging.getLogger("forebay")

ErrorForm = Callable[[ForebayError], Response]
"""How one API format answers a request that fails before its reply has begun."""


class MethodNotAllowed(ForebayError):
    code = "method_not_allowed"

    def __init__(self, message: str, allowed: str) -> None:
        super().__init__(f"{message} Use {allowed}.")
        self.allowed = allowed


class SlowReader(ForebayError):
    code = "slow_reader"


class BodyTimeout(ForebayError):
    code = "body_timeout"


class ClientLeft(ForebayError):
    code = "cancelled"


_STATUSES: dict[type, int] = {
    errors.InvalidRequest: 400,
    errors.Unauthorized: 401,
    errors.Forbidden: 403,
    errors.NotFound: 404,
    MethodNotAllowed: 405,
    SlowReader: 408,
    BodyTimeout: 408,
    errors.Conflict: 409,
    errors.BodyTooLarge: 413,
    errors.QueueFull: 429,
    errors.RateLimited: 429,
    errors.InsufficientQuota: 429,
    ClientLeft: 499,  # nginx's number; only a proxy's log ever sees it
    errors.TryLater: 503,
    errors.EngineDied: 503,
    errors.StartFailed: 503,
}
_OPENAI_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class OpenAIErrorDetail(Struct):
    message: str
    type: str
    param: str | None
    code: str


class OpenAIError(Struct):
    error: OpenAIErrorDetail


class PlainError(Struct):
    error: str


def status_of(error: BaseException) -> int:
    """The status of the error's nearest class in the table, or 500."""
    return next((_STATUSES[kind] for kind in type(error).__mro__ if kind in _STATUSES), 500)


def presentable(error: Exception) -> ForebayError:
    """Anything but our own errors is a bug, whose details belong in the log and not in a reply."""
    if isinstance(error, ForebayError):
        return error
    logger.error("A request failed unexpectedly.", exc_info=error)
    return ForebayError("The server failed unexpectedly. Its log has the details.")


def error_response(
    error: ForebayError, body: bytes, media_type: str = "application/json", status: int | None = None
) -> Response:
    """Wrap an API format's error body in the status and the headers that the error calls for."""
    status = status or status_of(error)
    headers = {}
    if not error.should_retry:
        # OpenAI's and Anthropic's SDKs obey this header, and without it retry every 408, 429 and 5xx.
        headers["x-should-retry"] = "false"
    if status in (429, 503):
        wait_s = error.retry_after_s if isinstance(error, errors.TryLater) else 1
        headers["retry-after"] = str(max(1, math.ceil(wait_s)))
    if status == 401:
        headers["www-authenticate"] = "Bearer"
    if isinstance(error, MethodNotAllowed):
        headers["allow"] = error.allowed
    return Response(body, status, headers, media_type)


def openai_body(error: ForebayError) -> bytes:
    status = status_of(error)
    kind = _OPENAI_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    if isinstance(error, errors.InsufficientQuota):
        kind = error.code
    param = error.param if isinstance(error, errors.InvalidRequest) else None
    return encode(OpenAIError(OpenAIErrorDetail(str(error), kind, param, error.code)))


def plain_body(error: ForebayError) -> bytes:
    return encode(PlainError(str(error)))


def openai_form(error: ForebayError) -> Response:
    return error_response(error, openai_body(error))


def plain_form(error: ForebayError) -> Response:
    return error_response(error, plain_body(error))
