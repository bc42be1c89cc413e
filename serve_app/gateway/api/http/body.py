"""Reading a request's body as JSON, whatever its Content-Type says and whichever tool saved it."""

import asyncio
import json
import math
import re
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Any, TypeVar
from urllib.parse import quote

import msgspec
from starlette.requests import Request

from serve_app.config.live import Limits
from serve_app.core.errors import BodyTooLarge, InvalidRequest
from serve_app.gateway.accounts.tab import current_tab
from serve_app.gateway.api.http.errors import BodyTimeout, ClientLeft
from serve_app.gateway.api.http.fields import Body
from serve_app.gateway.api.http.handover import BODY
from serve_app.gateway.text.threads import off_loop

T = TypeVar("T")

# Above this size the work goes to a thread, so that streams get their turns meanwhile.
_INLINE_BYTES = 64 * 2**10
_BYTES_PER_CONTAINER = 64  # of limits.body_bytes, for each array or object that a body may hold
_DOCUMENT = "forebay.document"
_SLOWEST_BYTES_PER_S = 500
_WESTERN_CHARSET = re.compile(r"charset=\"?(iso-8859-1|latin-?1|windows-1252|cp1252)\b", re.IGNORECASE)
_HINTS = {
    "`": " Remove the Markdown fence.",
    **dict.fromkeys("/#", " JSON has no comments."),
    **dict.fromkeys("'“”", " JSON needs plain double quotes. On Windows, send a file with curl -d @FILE."),
}
_SURROGATE = re.compile("[\ud800-\udfff]")


async def read_body(request: Request, limits: Limits, decode: Callable[[dict[str, Any]], T]) -> T:
    """`decode` gets the body's JSON object, whose numbers are finite and whose text is valid Unicode."""
    raw, tab = request.scope.get(BODY) or await _receive(request, limits), current_tab.get()

    def work() -> T:
        if _DOCUMENT in request.scope:
            return decode(request.scope.pop(_DOCUMENT))
        document = parse_object(_as_text(raw, request), limits)
        if tab:
            tab.name_user(document)
        return decode(document)

    body = work() if len(raw) <= _INLINE_BYTES else await off_loop(work)
    if isinstance(body, Body):
        name_ignored(request, body.ignored)
    return body


async def peek_json(request: Request, limits: Limits) -> dict[str, Any]:
    """The body's JSON object, which the next `read_body` takes without parsing it again."""
    request.scope[_DOCUMENT] = document = await read_body(request, limits, dict)
    return document


def name_ignored(request: Request, names: Iterable[str]) -> None:
    """Have the reply say that these parts of the request had no effect."""
    for name in names:
        # A name is the client's own text, and a proxy holds all headers in a few kilobytes.
        request.scope["state"].setdefault("ignored", {})[quote(name, safe="[]")[:40]] = None


async def body_chunks(request: Request, timeout_s: float) -> AsyncIterator[bytes]:
    """The body as it arrives. A client that stalls or trickles cannot keep its connection.

    Waiting uses up credit. Each byte earns some back, up to `timeout_s`.
    """
    clock, credit_s, more = asyncio.get_running_loop().time, timeout_s, True
    while more:
        deadline_s = clock() + credit_s
        try:
            async with asyncio.timeout_at(deadline_s):
                message = await request.receive()
        except TimeoutError:
            raise BodyTimeout(
                f"The body stalled for {timeout_s:g} s. Check Content-Length, or raise limits.body_timeout_s."
            ) from None
        if message["type"] == "http.disconnect":
            raise ClientLeft("The client left before it had sent the body.")
        chunk, more = message.get("body", b""), message.get("more_body", False)
        credit_s = min(timeout_s, deadline_s - clock() + len(chunk) / _SLOWEST_BYTES_PER_S)
        if chunk:
            yield chunk


async def _receive(request: Request, limits: Limits) -> bytes:
    def too_large(size: str) -> BodyTooLarge:
        return BodyTooLarge(
            f"The body has {size} bytes, and the limit is {limits.body_bytes}. "
            "Send less, or raise limits.body_bytes."
        )

    if request.headers.get("content-encoding", "identity").lower() not in ("identity", "utf-8"):
        raise InvalidRequest("A compressed body is not supported. Send it without Content-Encoding.")
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and float(declared) > limits.body_bytes:
        raise too_large(declared)
    chunks, size = [], 0
    async for chunk in body_chunks(request, limits.body_timeout_s):
        if (size := size + len(chunk)) > limits.body_bytes:
            raise too_large(f"at least {size}")
        chunks.append(chunk)
    request.scope[BODY] = body = b"".join(chunks)
    return body


def _as_text(raw: bytes, request: Request) -> str:
    encoding = json.detect_encoding(raw)
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        # Some clients declare Latin-1 and send UTF-8, so the declaration only comes second.
        if not _WESTERN_CHARSET.search(request.headers.get("content-type", "")):
            raise InvalidRequest(
                f"The body is not valid {encoding.removesuffix('-sig').upper()} at byte {error.start}. "
                "Save it as UTF-8, or add '; charset=windows-1252' to Content-Type if that is its encoding."
            ) from None
        text = raw.decode("cp1252", errors="replace")
    # A byte-order mark may have been added twice, and DOS tools end a file with Ctrl-Z.
    return text.lstrip("\ufeff").rstrip("\x1a\0 \t\r\n")


def parse_object(text: str, limits: Limits) -> dict[str, Any]:
    if not text:
        raise InvalidRequest("The body is empty. Send a JSON object.")
    max_depth, brackets = limits.json_depth, text.count("[") + text.count("{")
    # Building millions of tiny arrays would hold the interpreter for seconds, on any thread.
    max_containers = max(limits.body_bytes // _BYTES_PER_CONTAINER, _INLINE_BYTES)
    if brackets > max_containers and (brackets := _containers(text)) > max_containers:
        raise BodyTooLarge(
            f"The body has {brackets} arrays and objects, and the limit is {max_containers}. "
            "Send fewer, or raise limits.body_bytes."
        )
    try:
        try:
            document = msgspec.json.decode(text)
        except msgspec.DecodeError:
            raise _explain(text) from None
    except RecursionError:
        raise _too_deep(max_depth) from None
    if not isinstance(document, dict):
        raise InvalidRequest('The body must be a JSON object, such as {"prompt": "Hello"}.')
    if brackets > max_depth and _deeper_than(document, max_depth):
        raise _too_deep(max_depth)
    return document


def _containers(text: str) -> int:
    """Count the opening brackets outside strings, a piece at a time so that other threads get turns."""
    text = text.replace("\\\\", "").replace('\\"', "")
    count = quotes = 0
    for start in range(0, len(text), _INLINE_BYTES):
        between_quotes = text[start : start + _INLINE_BYTES].split('"')
        outside = "".join(between_quotes[quotes % 2 :: 2])
        count += outside.count("[") + outside.count("{")
        quotes += len(between_quotes) - 1
    return count


def _deeper_than(document: dict[str, Any], max_depth: int) -> bool:
    level: list[Any] = [document]
    for _ in range(max_depth):
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) is dict or type(child) is list
        ]
        if not level:
            return False
    return True


def _too_deep(max_depth: int) -> InvalidRequest:
    return InvalidRequest(
        f"The body nests deeper than the limit of {max_depth} levels. Flatten it, or raise limits.json_depth."
    )


def _explain(text: str) -> InvalidRequest:
    """Find what the strict parser refused. The standard one is lenient enough to show the place."""
    try:
        document = json.loads(text)
    except json.JSONDecodeError as error:
        return InvalidRequest(
            f"The body is not valid JSON: {error.msg.removesuffix(' at')} at line {error.lineno}, "
            f"column {error.colno}.{_hint(text, error.pos)}"
        )
    except ValueError:
        return InvalidRequest("The body holds a number with too many digits.")
    for key, value in document.items() if isinstance(document, dict) else ():
        if fault := _fault([key, value]):
            field = key[:64].encode(errors="backslashreplace").decode()
            return InvalidRequest(f"'{field}' holds {fault}.", field)
    return InvalidRequest("The body must be a JSON object with finite numbers and valid Unicode text.")


def _hint(text: str, position: int) -> str:
    found, before = text[position : position + 1], text[:position].rstrip()[-1:]
    if (before == "," and found in ("}", "]")) or (
        found == "," and text[position + 1 :].lstrip()[:1] in "}]"
    ):
        return " Remove the trailing comma."
    return _HINTS.get(found, "")


def _fault(pending: list[Any]) -> str | None:
    while pending:
        match pending.pop():
            case float(number) if not math.isfinite(number):
                return "a number that is not finite"
            case str(text) if _SURROGATE.search(text):
                return "text that is not valid Unicode: half of a surrogate pair, as when an emoji is cut"
            case list(items):
                pending += items
            case dict(members):
                pending += [*members, *members.values()]
    return None
