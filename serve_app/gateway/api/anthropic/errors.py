"""Anthropic's error body."""

from typing import Literal

from msgspec import Struct
from msgspec.json import encode
from starlette.responses import Response

from serve_app.core.errors import ContextExceeded, ForebayError
from serve_app.gateway.api.http.errors import error_response, status_of

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


class AnthropicErrorDetail(Struct):
    type: str
    message: str


class AnthropicError(Struct, kw_only=True):
    type: Literal["error"] = "error"
    error: AnthropicErrorDetail
    request_id: None = None


def anthropic_body(error: ForebayError) -> bytes:
    status = status_of(error)
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    # Agents match on Anthropic's words to know that they must shorten their history.
    message = f"prompt is too long. {error}" if isinstance(error, ContextExceeded) else str(error)
    return encode(AnthropicError(error=AnthropicErrorDetail(kind, message)))


def anthropic_form(error: ForebayError) -> Response:
    return error_response(error, anthropic_body(error))
