"""The bytes behind an image's URL. Nothing here opens a file."""

import asyncio
from binascii import a2b_base64
from collections.abc import Sequence
from urllib.parse import unquote_to_bytes

from serve_app.config.live import LiveSettings
from serve_app.core.errors import InvalidRequest
from serve_app.core.prompt import ImagePart
from serve_app.gateway.frontend.images.limits import ByteBudget

# Decoding holds the interpreter's lock, so it goes a piece at a time.
_PIECE_CHARS = 2**18
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_LONGEST_HEADER = 256


async def read_files(parts: Sequence[ImagePart], live: LiveSettings) -> list[bytes]:
    budget = ByteBudget(live.limits.image_bytes)
    inline, remote = {}, {}
    for index, part in enumerate(parts):
        start = part.url[:_LONGEST_HEADER].lstrip().lower()
        if start.startswith("data:"):
            inline[index] = part
        elif start.startswith(("http://", "https://")):
            remote[index] = part
        else:
            raise InvalidRequest(
                f"'{part.where}' needs a data URL, such as data:image/png;base64,... "
                "Files on the server are never read.",
                part.where,
            )
    files = await asyncio.to_thread(lambda: {at: _inline_file(part, budget) for at, part in inline.items()})
    if remote:
        # Few gateways fetch images, and its HTTP client is slow to import.
        from serve_app.gateway.frontend.images.fetching import fetch_all

        files.update(zip(remote, await fetch_all(list(remote.values()), live, budget), strict=True))
    return [files[index] for index in range(len(parts))]


def _inline_file(part: ImagePart, budget: ByteBudget) -> bytes:
    """The media type is not read, because the file itself tells what it is."""
    header, comma, _ = part.url[:_LONGEST_HEADER].partition(",")
    if not (comma and header.rstrip().lower().endswith("base64")):
        raise InvalidRequest(
            f"The data URL of '{part.where}' must start like data:image/png;base64,", part.where
        )
    pieces, rest = [], b""
    try:
        for start in range(len(header) + 1, len(part.url), _PIECE_CHARS):
            text = rest + part.url[start : start + _PIECE_CHARS].encode("ascii")
            cut = text.find(b"%", -2) if b"%" in text[-2:] else len(text)  # an escape may span two pieces
            digits = unquote_to_bytes(text[:cut]).translate(_URL_SAFE, b" \t\r\n=")
            whole = len(digits) - len(digits) % 4
            rest = digits[whole:] + text[cut:]
            pieces.append(a2b_base64(digits[:whole], strict_mode=True))
            budget.take(len(pieces[-1]), part.where)
        pieces.append(a2b_base64(rest + b"=" * (-len(rest) % 4), strict_mode=True))
    except ValueError:
        raise InvalidRequest(
            f"The data of '{part.where}' is not base64. Encode the file's bytes once, and send them all.",
            part.where,
        ) from None
    budget.take(len(pieces[-1]), part.where)
    return b"".join(pieces)
