"""Files in a chat as text, and a note in place of what the model cannot read.

A client cannot change its history, so to refuse something there would end the conversation for good. Only
what is in the newest user message is refused.
"""

import re
from base64 import b64decode
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any
from urllib.parse import unquote_to_bytes

from serve_app.core.errors import InvalidRequest
from serve_app.core.prompt import Chat, ImagePart
from serve_app.gateway.text.chat.images import IMAGE_KINDS

_FILE_KINDS = ("file", "input_file")
MEDIA = dict.fromkeys(("input_audio", "audio_url"), "audio")
MEDIA |= dict.fromkeys(("input_video_reference", "video_url"), "a video")
_KINDS = (*IMAGE_KINDS, *_FILE_KINDS, *MEDIA)
_NOT_TEXT = re.compile(r"(audio|video|image)/(?!svg)|application/pdf", re.IGNORECASE)
# Python's other codecs are no character sets, and some take quadratic time.
_CHARSET = re.compile(r"charset=\"?((?:utf-?(?:16|32)|iso|windows|cp|latin|shift|euc|gb|big|koi)[\w-]*)")
_MOST_IGNORED = 16  # they go in a header


class Attachments:
    """Reads those of one request, in order."""

    def __init__(self) -> None:
        self.newest = False  # whether the newest user message is being read
        self.ignored: list[str] = []

    def ignore(self, kind: str, where: str) -> None:
        name = f"{where.partition('[')[0]}.{kind}"
        if name not in self.ignored and len(self.ignored) < _MOST_IGNORED:
            self.ignored.append(name)

    def unreadable(self, what: str, kind: str, where: str) -> str:
        """A note or a refusal for a part of the type `kind`. `what` is such as "a PDF"."""
        if self.newest:
            raise InvalidRequest(
                f"'{where}' ({kind}) is {what}, but only text and images are supported. Send its text.", where
            )
        return self.note(what, kind, where)

    def note(self, what: str, kind: str, where: str) -> str:
        self.ignore(kind, where)
        return f"[Here stood {what}, which you cannot read.]"

    def file(self, fields: Mapping[str, Any], kind: str, where: str) -> str:
        """A file in OpenAI's form."""
        data = fields.get("file_data") or fields.get("file_url")
        if fields.get("file_id") and not data:
            text = self.unreadable("a file that is named by 'file_id'", kind, where)
        elif not isinstance(data, str):
            raise InvalidRequest(f"'{where}' needs a string in 'file_data'.", where)
        else:
            text = self.text_at(data if ":" in data[:8] else f"data:;base64,{data}", kind, where)
        return labelled(text, File=fields.get("filename"))

    def text_at(self, url: str, kind: str, where: str) -> str:
        """The text in a data URL. No other address is fetched."""
        if url[:5].lower() != "data:":
            return labelled(self.unreadable("a file at a web address", kind, where), URL=url)
        header, _, payload = url[5:].partition(",")
        try:
            data = b64decode(payload) if header.lower().endswith("base64") else unquote_to_bytes(payload)
        except ValueError:
            return self.unreadable("a file whose base64 is not valid", kind, where)
        if data.startswith(b"%PDF-"):
            return self.unreadable("a PDF", kind, where)
        charset = found[1] if (found := _CHARSET.search(header.lower())) else "utf-8-sig"
        with suppress(UnicodeError, LookupError):
            if not _NOT_TEXT.match(header) and "\0" not in (text := data.decode(charset)):
                return text
        return self.unreadable("a file that is not text in UTF-8 or in its stated charset", kind, where)


def labelled(text: str, **labels: object) -> str:
    """A text under a line for each label that has a value."""
    return "".join(f"{name}: {value}\n" for name, value in labels.items() if value) + text


def has_attachments(messages: Any) -> bool:
    """`normalise` checks the rest of the messages' form."""
    return isinstance(messages, list | tuple) and any(
        _kind(part) in _KINDS for message in messages for part in _parts(message)
    )


def with_attachments_read(chat: Chat, image_refusal: str | None) -> Chat:
    """Only text and images are left, and with a refusal, which says why the model sees none, only text."""
    attachments = Attachments()
    users = [at for at, each in enumerate(chat.messages) if _role(each) == "user"]

    def read(part: Any, where: str) -> Any:
        kind = _kind(part)
        if kind in IMAGE_KINDS and image_refusal:
            if isinstance(part, ImagePart):  # its API format knows best where the client put it
                where, newest = part.where, part.newest
            else:
                newest = attachments.newest
            if newest:
                raise InvalidRequest(f"'{where}' is an image, but {image_refusal}.", where)
            return attachments.note("an image", kind, where)
        if kind in _FILE_KINDS:
            return attachments.file(part["file"] if isinstance(part.get("file"), dict) else part, kind, where)
        return attachments.unreadable(MEDIA[kind], kind, where) if kind in MEDIA else part

    messages = list(chat.messages)
    for at, message in enumerate(messages):
        if parts := _parts(message):
            attachments.newest = [at] == users[-1:]
            content = [read(part, f"messages[{at}].content[{index}]") for index, part in enumerate(parts)]
            messages[at] = {**message, "content": content}
    return replace(chat, messages=messages, ignored=[*chat.ignored, *attachments.ignored])


def _role(message: Any) -> str:
    return str(message.get("role")).strip().lower() if isinstance(message, dict) else ""


def _parts(message: Any) -> Sequence[Any]:
    content = message.get("content") if isinstance(message, dict) else None
    return content if isinstance(content, list | tuple) else ()


def _kind(part: Any) -> str:
    if isinstance(part, ImagePart):
        return part.kind
    return kind if isinstance(part, dict) and isinstance(kind := part.get("type"), str) else ""
