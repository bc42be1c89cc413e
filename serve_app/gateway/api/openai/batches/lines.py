"""A batch's input file, as one request or one refusal for each line that is not blank."""

import codecs
import hashlib
import io
import json
import re
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec

from serve_app.config.live import Limits
from serve_app.core.errors import BodyTooLarge, InvalidRequest
from serve_app.gateway.api.http.body import parse_object
from serve_app.gateway.api.openai.batches.shapes import full_path

# Files that were joined have a byte-order mark in the middle, and DOS tools end one with Ctrl-Z.
_PADDING = " \t\ufeff\x1a\0"
_MAX_ID_CHARS = 512
_CUSTOM_ID = re.compile(r'"custom_id"\s*:\s*("(?:[^"\\]|\\.){1,512}")')
_FIELDS = ("custom_id", "method", "url", "body")


@dataclass(slots=True)
class Line:
    number: int  # as an editor counts, with blank lines
    chars: int
    custom_id: str | int | None = None
    body: dict[str, Any] | None = None
    refusal: InvalidRequest | None = None
    requests: int = 1  # the places that it takes in the queue


async def numbered_lines(pieces: AsyncIterator[bytes], max_chars: int) -> AsyncIterator[tuple[int, str]]:
    """A line that is too long comes cut, but still longer than `max_chars`."""
    number, kept = 1, 0
    parts: list[str] = []
    async for text in _decoded(pieces):
        *whole, rest = text.split("\n")
        for end in whole:
            line = "".join([*parts, end])
            if len(line) > max_chars or (line := line.strip(_PADDING)):
                yield number, line
            number, kept, parts = number + 1, 0, []
        if kept <= max_chars:
            parts.append(rest)
            kept += len(rest)


async def _decoded(pieces: AsyncIterator[bytes]) -> AsyncIterator[str]:
    piece: bytes | None = await anext(pieces, b"")
    encoding = json.detect_encoding(piece or b"")
    # A byte that is not UTF-8 then fails its own line, and no other.
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)("surrogateescape"), True)
    try:
        while piece is not None:
            yield decoder.decode(piece)
            piece = await anext(pieces, None)
        yield decoder.decode(b"", True) + "\n"
    except UnicodeError:
        raise InvalidRequest(f"The file is not valid {encoding.upper()}. Save it as UTF-8.") from None


class LineReader:
    """Give it every line in order, since it remembers the ids."""

    def __init__(self, endpoint: str, limits: Limits) -> None:
        self._endpoint = endpoint
        self._limits = limits
        self._seen: set[int] = set()

    def read(self, number: int, text: str) -> Line:
        line = Line(number, len(text))
        try:
            document = self._document(text, line)
            line.body = self._body(document, line)
            line.requests = self._requests(line.body)
        except InvalidRequest as refusal:
            line.refusal = refusal.with_traceback(None)
        if line.custom_id is not None:
            digest = int.from_bytes(hashlib.blake2b(repr(line.custom_id).encode(), digest_size=11).digest())
            if digest in self._seen:
                message = f"An earlier line has the custom_id {line.custom_id!r} too. Give each its own."
                return Line(number, len(text), refusal=InvalidRequest(message, "custom_id"))
            self._seen.add(digest)
        return line

    def _document(self, text: str, line: Line) -> dict[str, Any]:
        limit_bytes = self._limits.body_bytes
        try:
            if len(text.encode()) > limit_bytes:
                raise BodyTooLarge(
                    f"The line has over {limit_bytes} bytes. Shorten it, or raise limits.body_bytes."
                )
            return parse_object(text, self._limits)
        except (InvalidRequest, UnicodeEncodeError) as error:
            # Its owner looks for the failure by its id.
            if found := _CUSTOM_ID.search(text):
                with suppress(msgspec.DecodeError, UnicodeError):
                    line.custom_id = msgspec.json.decode(found[1])
            if isinstance(error, InvalidRequest):
                raise
            raise InvalidRequest("The line is not valid UTF-8. Save the file as UTF-8.") from None

    def _requests(self, body: dict[str, Any]) -> int:
        texts, choices = body.get("input" if self._endpoint == "/v1/embeddings" else "prompt"), body.get("n")
        count = len(texts) if isinstance(texts, list) and texts and not isinstance(texts[0], int) else 1
        return count * (max(choices, 1) if isinstance(choices, int) else 1)

    def _body(self, document: dict[str, Any], line: Line) -> dict[str, Any]:
        custom_id, method, url, body = map(document.get, _FIELDS)
        if type(custom_id) not in (str, int) or not 0 < len(str(custom_id)) <= _MAX_ID_CHARS:
            raise InvalidRequest(
                f"'custom_id' must be a string of 1 to {_MAX_ID_CHARS} characters.", "custom_id"
            )
        line.custom_id = custom_id
        if str(method or "POST").upper() != "POST":
            raise InvalidRequest("'method' must be POST.", "method")
        if url and full_path(url) != self._endpoint:
            raise InvalidRequest(f"'url' must be the batch's endpoint, {self._endpoint}.", "url")
        if not isinstance(body, dict):
            raise InvalidRequest(
                f"'body' must be an object: what you would send to {self._endpoint}.", "body"
            )
        if unknown := next((name[:64] for name in document if name not in _FIELDS), None):
            raise InvalidRequest(
                f"A line has no field '{unknown}'. Remove it, or move it into 'body'.", unknown
            )
        if body.get("stream"):
            raise InvalidRequest("A request in a batch cannot stream. Remove 'stream'.", "stream")
        return body
