"""A chat's images, read and checked before the request is queued."""

import asyncio
import hashlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TypeVar

from cachetools import LRUCache

from serve_app.config.live import Limits, LiveSettings
from serve_app.core.errors import InvalidRequest, TooManyImages
from serve_app.core.prompt import Chat, ImagePart, Prompt
from serve_app.gateway.frontend.images.limits import DECODERS, Turns
from serve_app.gateway.frontend.images.sources import read_files
from serve_app.gateway.text.chat.attachments import has_attachments, with_attachments_read
from serve_app.gateway.text.chat.images import with_slots
from serve_app.media.layouts import Layout
from serve_app.media.vision import Vision

P = TypeVar("P", bound=Prompt)

_LOW_DETAIL_SIDE = 512
# Decoding has threads of its own: few, to bound its memory, and apart, so that it holds up no text.
_DECODERS = ThreadPoolExecutor(DECODERS, thread_name_prefix="forebay-images")
# A conversation sends its images again with every turn.
_SIZES: LRUCache[str, tuple[int, int]] = LRUCache(4096)


@dataclass(frozen=True)
class Picture:
    data: bytes
    size: tuple[int, int]
    digest: str
    where: str


@dataclass(frozen=True, kw_only=True)
class IllustratedChat(Chat):
    """Its messages hold a numbered slot for each picture."""

    pictures: Sequence[Picture]
    layout: Layout


async def with_pictures(
    prompt: P, name: str, vision: Vision, live: LiveSettings, salt: str | None, own_turns: Callable[[], Turns]
) -> P | Chat:
    """The prompt itself, unless it is a chat with attachments. Only work with one salt shares a cache."""
    if not isinstance(prompt, Chat) or not has_attachments(prompt.messages):
        return prompt
    refusal = None if vision.layout else f"the model '{name}' {vision.refusal}"
    chat = await asyncio.to_thread(with_attachments_read, prompt, refusal)
    if not vision.layout or (found := with_slots(chat.messages)) is None:
        return chat
    messages, parts = found
    _check_count(parts, vision, live.limits)
    turns = own_turns()
    async with turns.to_read:
        pictures = await _read(parts, live, salt, turns)
    return IllustratedChat(**vars(replace(chat, messages=messages)), pictures=pictures, layout=vision.layout)


async def _read(
    parts: Sequence[ImagePart], live: LiveSettings, salt: str | None, turns: Turns
) -> list[Picture]:
    files = await read_files(parts, live)
    digests = await asyncio.to_thread(_check_headers, parts, files, live.limits, salt)
    pictures = []
    for part, data, digest in zip(parts, files, digests, strict=True):
        if (size := _SIZES.get(digest)) is None:
            loop = asyncio.get_running_loop()
            async with turns.to_decode:
                size = _SIZES[digest] = await loop.run_in_executor(_DECODERS, _decoded_size, data, part.where)
        if part.detail == "low" and (shrink := max(size) / _LOW_DETAIL_SIDE) > 1:
            size = max(1, round(size[0] / shrink)), max(1, round(size[1] / shrink))
            digest = hashlib.sha256(f"{digest}{size}".encode()).hexdigest()
        pictures.append(Picture(data, size, digest, part.where))
    return pictures


def _check_count(parts: Sequence[ImagePart], vision: Vision, limits: Limits) -> None:
    for limit, setting in ((vision.max_images, "the model's max_images"), (limits.images, "limits.images")):
        if limit is not None and len(parts) > limit:
            raise TooManyImages(
                f"The request has {len(parts)} images, and the limit is {limit}. "
                f"Send fewer, or raise {setting}.",
                parts[limit].where,
            )


def _check_headers(
    parts: Sequence[ImagePart], files: Sequence[bytes], limits: Limits, salt: str | None
) -> list[str]:
    """Gives each file's digest. A small file can hold a vast image, so this comes before any decoding."""
    from serve_app.media.decoding import Unreadable, count_pixels

    total = 0
    for part, data in zip(parts, files, strict=True):
        try:
            total += (pixels := count_pixels(data))
        except Unreadable as error:
            raise InvalidRequest(f"'{part.where}' {error}.", part.where) from None
        if pixels > limits.image_pixels:
            raise InvalidRequest(
                f"'{part.where}' has {pixels} pixels, and the limit is {limits.image_pixels}. "
                "Scale it down, or raise limits.image_pixels.",
                part.where,
            )
        if total > limits.request_image_pixels:
            raise TooManyImages(
                f"With '{part.where}' the images have {total} pixels, and the limit is "
                f"{limits.request_image_pixels}. Scale them down, or raise limits.request_image_pixels.",
                part.where,
            )
    salted = repr(salt).encode()
    return [hashlib.sha256(hashlib.sha256(data).digest() + salted).hexdigest() for data in files]


def _decoded_size(data: bytes, where: str) -> tuple[int, int]:
    from serve_app.media.decoding import Unreadable, decode

    try:
        return decode(data).size
    except Unreadable as error:
        raise InvalidRequest(f"'{where}' {error}.", where) from None
