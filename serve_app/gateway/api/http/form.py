"""A multipart body, whose file is passed on as it arrives."""

from typing import Any, NamedTuple, Protocol

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.requests import Request

from serve_app.core.errors import BodyTooLarge, InvalidRequest
from serve_app.gateway.api.http.body import body_chunks

_FORM_BYTES = 2**14  # for all but the file's own bytes


class FormLimit(NamedTuple):
    file_bytes: int
    setting: str
    how: str  # to send a right form

    def exceeded(self, size: str) -> BodyTooLarge:
        return BodyTooLarge(
            f"The upload has {size} bytes, and a file's limit is {self.file_bytes}. "
            f"Split it, or raise {self.setting}."
        )


class File(Protocol):
    @property
    def size_bytes(self) -> int: ...

    async def write(self, data: bytes, /) -> None: ...


class Form:
    """Filled by the parser's callbacks. Take `file_data` away as it comes."""

    def __init__(self) -> None:
        self.fields: dict[str, Any] = {}
        self.filename: str | None = None
        self.file_data: list[bytes] = []
        self.ended = False
        self._header = self._value = b""
        self._name: str | None = ""  # None for the file

    def callbacks(self) -> Any:
        return {name: getattr(self, name) for name in dir(self) if name.startswith("on_")}

    def on_part_begin(self) -> None:
        self._name = ""

    def on_header_field(self, data: bytes, start: int, end: int) -> None:
        self._header += data[start:end]

    def on_header_value(self, data: bytes, start: int, end: int) -> None:
        self._value += data[start:end]

    def on_header_end(self) -> None:
        if self._header.lower() == b"content-disposition":
            options = parse_options_header(self._value)[1]
            self._name = options.get(b"name", b"").decode(errors="replace")
            if self._name == "file" and b"filename" in options:
                if self.filename is not None:
                    raise InvalidRequest("The form has two files. Upload one at a time.", "file")
                self._name, self.filename = None, options[b"filename"].decode(errors="replace")
        self._header = self._value = b""

    def on_part_data(self, data: bytes, start: int, end: int) -> None:
        if self._name is None:
            self.file_data.append(data[start:end])
        else:
            self._value += data[start:end]

    def on_part_end(self) -> None:
        if self._name is not None:
            name, nested, key = self._name.removesuffix("]").partition("[")
            value, before = self._value.decode(errors="replace"), self.fields.get(name)
            if key:
                self.fields[name] = (before if isinstance(before, dict) else {}) | {key: value}
            elif nested:
                self.fields[name] = [*(before if isinstance(before, list) else ()), value]
            else:
                self.fields[name] = value
        self._value = b""

    def on_end(self) -> None:
        self.ended = True


async def receive_form(request: Request, file: File, limit: FormLimit, timeout_s: float) -> Form:
    """Starlette's own parser would first copy the whole file to a temporary one, with no limit."""
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and float(declared) > limit.file_bytes + _FORM_BYTES:
        raise limit.exceeded(declared)
    media_type, options = parse_options_header(request.headers.get("content-type", ""))
    if media_type.lower() != b"multipart/form-data" or not options.get(b"boundary"):
        raise InvalidRequest(f"The body is not a form. {limit.how}")
    form, received = Form(), 0
    try:
        parser = MultipartParser(options[b"boundary"], form.callbacks())
        async for chunk in body_chunks(request, timeout_s):
            parser.write(chunk)
            received += len(chunk)
            data, form.file_data = b"".join(form.file_data), []
            if (size := file.size_bytes + len(data)) > limit.file_bytes:
                raise limit.exceeded(f"at least {size}")
            if received - size > _FORM_BYTES:
                raise BodyTooLarge(f"The form has over {_FORM_BYTES} bytes beside its file. {limit.how}")
            await file.write(data)
    except FormParserError:
        raise InvalidRequest(f"The form is malformed. {limit.how}") from None
    if not form.ended:
        raise InvalidRequest("The form ends before its closing boundary. Send the file again.")
    if form.filename is None:
        raise InvalidRequest(f"The form has no file. {limit.how}", "file")
    return form
