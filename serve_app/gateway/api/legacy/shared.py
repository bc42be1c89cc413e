"""What the older formats share: a body with one prompt, and frames that repeat the whole text so far."""

from typing import Any, ClassVar

from msgspec.json import encode
from starlette.requests import Request

from serve_app.gateway.api.http.exchange import prepare, served_name
from serve_app.gateway.api.http.fields import LenientBody, ModelHint
from serve_app.gateway.api.http.streaming import Framing
from serve_app.gateway.frontend.generation import Generation
from serve_app.gateway.frontend.service import Service
from serve_app.gateway.frontend.task import Delta, Task


class PromptRequest(LenientBody):
    prompt: str
    model: ModelHint = None

    async def prepare(self, service: Service, request: Request, **task_fields: Any) -> Generation:
        key_name = request.state.key_name
        task = Task(
            prompts=[self.prompt],
            model=served_name(service, self.model, key_name),
            key_name=key_name,
            uses_generation_config=False,
            **task_fields,
        )
        return await prepare(service, request, task)


class CumulativeFraming(Framing):
    """The texts are kept as they stand inside a JSON string, so nothing is encoded twice."""

    form: ClassVar[bytes]  # a frame, with %b for the texts

    def __init__(self, echo: str = "", n: int = 1, *, spaced: bool = False) -> None:
        self._texts = [encode(echo)[1:-1]] * n
        self._spaced = spaced  # the completion must begin with white space
        self._begun = False

    def frame(self, delta: Delta) -> bytes:
        if not delta.text and (self._begun or not delta.finish):
            return b""
        if self._spaced and not self._begun and not delta.text[:1].isspace():
            self._texts[delta.index] += b" "
        self._begun = True
        self._texts[delta.index] += encode(delta.text)[1:-1]
        return self.form % b'", "'.join(self._texts)
