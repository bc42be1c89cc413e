"""Images in messages. Each becomes a slot in its message's text, and so survives any rewriting."""

import re
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from serve_app.core.errors import InvalidRequest
from serve_app.core.prompt import ImagePart, ImageText
from serve_app.gateway.text.chat.messages import Message, text_of_part
from serve_app.gateway.text.chat.sandbox import Render

_STEM = f"forebay{secrets.token_hex(8)}image"  # which no client can write
_SLOT = re.compile(rf"{_STEM}(\d+)_")
IMAGE_KINDS = ("image_url", "input_image", "image")
_DETAILS = (None, "auto", "low", "high", "original")


def with_slots(messages: Any) -> tuple[list[Any], list[ImagePart]] | None:
    """The messages and their images, or None if they have none. `normalise` checks the rest of their form."""
    if not isinstance(messages, list | tuple):
        return None
    images: list[ImagePart] = []
    changed: dict[int, Message] = {}
    for at, message in enumerate(messages):
        content = message.get("content") if isinstance(message, dict) else None
        if not isinstance(content, list | tuple) or not any(map(_is_image, content)):
            continue
        pieces, after_text = [], False
        for index, part in enumerate(content):
            if is_image := _is_image(part):
                pieces.append(f"{_STEM}{len(images)}_")
                images.append(_checked(part, f"messages[{at}].content[{index}]", message.get("role")))
            else:
                pieces.append("\n" * after_text + text_of_part(part, f"messages[{at}]"))
            after_text = not is_image
        changed[at] = {**message, "content": "".join(pieces)}
    return ([changed.get(at, each) for at, each in enumerate(messages)], images) if images else None


def slots_in(text: str) -> list[int]:
    return [int(number) for number in _SLOT.findall(text)]


def filling_slots(render: Render, image_text: ImageText) -> Render:
    """A user's images go to the template as parts. Few templates look for parts in any other turn."""
    takes_parts = False
    with suppress(InvalidRequest):
        probe = render([{"role": "user", "content": _parts(f"{_STEM}0_Hi")}], None, True, {})
        takes_parts = probe.count(image_text.marker) == 1

    def filled(message: Message) -> Message:
        if not isinstance(text := message.get("content"), str) or _STEM not in text:
            return message
        if takes_parts and message["role"] == "user":
            return {**message, "content": _parts(text)}
        return {**message, "content": _SLOT.sub(lambda _: image_text.written, text)}

    return lambda messages, *rest: render([filled(each) for each in messages], *rest)


def _parts(text: str) -> Sequence[dict[str, str]]:
    return [
        {"type": "image"} if index % 2 else {"type": "text", "text": piece}
        for index, piece in enumerate(_SLOT.split(text))
        if piece
    ]


def _is_image(part: Any) -> bool:
    return isinstance(part, ImagePart) or (isinstance(part, dict) and part.get("type") in IMAGE_KINDS)


def _checked(part: ImagePart | Mapping[str, Any], where: str, role: Any) -> ImagePart:
    if not isinstance(part, ImagePart):
        given = part.get("image_url") or part.get("image") or part.get("url")
        fields = {**part, **given} if isinstance(given, dict) else {**part, "url": given}
        if not isinstance(url := fields.get("url"), str):
            raise InvalidRequest(f"'{where}' is an image with no string in 'image_url.url'.", where)
        part = ImagePart(url, where, fields.get("detail"))
    if part.detail not in _DETAILS:
        raise InvalidRequest(
            f"The 'detail' of '{part.where}' must be auto, low, high or original.", part.where
        )
    if str(role).strip().lower() == "assistant":
        raise InvalidRequest(
            f"'{part.where}' is an image in the assistant's turn. Put it in a user's turn.",
            part.where,
        )
    return part
