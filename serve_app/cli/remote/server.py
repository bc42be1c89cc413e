"""The options that these commands share, and their calls to the server."""

import json
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.client import HTTPException, HTTPResponse
from typing import Annotated, Any
from urllib.error import HTTPError
from urllib.parse import urlencode, urlsplit

from typer import Option

from serve_app.config.keys import is_loopback
from serve_app.core.errors import ForebayError

LOCAL_URL = "http://127.0.0.1:8000"
Url = Annotated[str, Option("--url", envvar="FOREBAY_URL", help="The server's address.")]
ApiKey = Annotated[str | None, Option("--api-key", envvar="FOREBAY_API_KEY", help="Your key's secret.")]
Json = Annotated[bool, Option("--json", help="Print JSON, for a script.")]


class NoAnswer(ForebayError):
    """The server is out of reach, or asks to be called later."""


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_: Any) -> None:
        """The key would go along, to whichever host is named."""


class Server:
    def __init__(self, url: str, api_key: str | None, timeout_s: float | None = 60) -> None:
        # OpenAI's clients are given the address with /v1, so that is what people have at hand.
        self.url = (url if "://" in url else f"http://{url}").strip().rstrip("/").removesuffix("/v1")
        self._key, self._timeout_s = (api_key or "").strip(), timeout_s
        if not (self._key.isascii() and self._key.isprintable()):
            raise ForebayError("The API key has a character that no key has. Copy it again.")
        try:
            scheme, host = (parts := urlsplit(self.url)).scheme, parts.hostname
        except ValueError:
            scheme, host = "", None
        if scheme not in ("http", "https") or not host:
            raise ForebayError(f"'{url}' is not an address. Give one like {LOCAL_URL}.")
        proxies = urllib.request.ProxyHandler({} if is_loopback(host) else None)
        self._opener = urllib.request.build_opener(proxies, _NoRedirects)

    def call(self, method: str, path: str, body: Any = None, **query: Any) -> Any:
        with self.open(method, path, body, **query) as reply:
            text = reply.read()
        try:
            return json.loads(text)
        except ValueError:
            raise ForebayError(f"{self.url} did not answer as Forebay does. Check --url.") from None

    @contextmanager
    def open(self, method: str, path: str, body: Any = None, **query: Any) -> Iterator[HTTPResponse]:
        given = urlencode({name: value for name, value in query.items() if value is not None}, doseq=True)
        headers = {"content-type": "application/json"}
        headers |= {"authorization": f"Bearer {self._key}"} if self._key else {}
        data = None if body is None else json.dumps(body, default=str).encode()
        request = urllib.request.Request(
            f"{self.url}{path}?{given}".rstrip("?"), data, headers, method=method
        )
        try:
            with self._opener.open(request, timeout=self._timeout_s) as reply:
                yield reply
        except HTTPError as error:
            raise (NoAnswer if error.code >= 500 else ForebayError)(self._refusal(error)) from None
        except BrokenPipeError:
            raise  # of our own output, as under `head`
        except (OSError, HTTPException, ValueError) as error:
            cause = getattr(error, "reason", error)
            raise NoAnswer(
                f"No answer from {self.url}: {getattr(cause, 'strerror', None) or cause}. "
                "Check that it runs, and --url or FOREBAY_URL."
            ) from None

    def _refusal(self, error: HTTPError) -> str:
        if error.code == 401 and not self._key:
            return f"{self.url} needs an API key. Set FOREBAY_API_KEY, or pass --api-key."
        with error, suppress(ValueError, LookupError, TypeError, OSError, HTTPException):
            return message_of(json.load(error))
        moved = f" It has moved to {place}." if (place := error.headers.get("location")) else ""
        return f"{self.url} answered {error.code} {error.reason}.{moved} Check --url."


def message_of(reply: Any) -> str:
    error = reply["error"]
    return str(error["message"] if isinstance(error, dict) else error)
