"""Speech to text: OpenAI's transcriptions and translations."""

import html
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Annotated, Any, ClassVar, Literal

from fastapi import APIRouter, Request
from msgspec.json import encode
from pydantic import BeforeValidator, Field
from starlette.responses import PlainTextResponse, Response
from starlette.types import Receive, Scope, Send

from serve_app.core.errors import ForebayError, InvalidRequest
from serve_app.gateway.accounts.tab import current_tab
from serve_app.gateway.api.http.body import name_ignored
from serve_app.gateway.api.http.connection import WhileConnected
from serve_app.gateway.api.http.errors import OpenAIError, openai_body
from serve_app.gateway.api.http.exchange import json_reply, model_for
from serve_app.gateway.api.http.fields import Body
from serve_app.gateway.api.http.form import FormLimit, receive_form
from serve_app.gateway.api.http.openapi import describe
from serve_app.gateway.api.http.streaming import DONE, EVENT_STREAM, FramingOf, StreamedReply, event
from serve_app.gateway.frontend.served_model import ServedModel
from serve_app.gateway.frontend.service import Service
from serve_app.gateway.frontend.speech.transcription import Segment, SpeechTask, Transcription
from serve_app.gateway.text.whisper import LANGUAGES

_HOW = "Send multipart/form-data with 'file', as in: curl -F model=NAME -F file=@speech.mp3"
_SPEAKERS = "Whisper does not tell speakers apart."
_LISTED = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)


class SpeechForm(Body):
    tolerant: ClassVar[bool] = True
    hints: ClassVar[frozenset[str]] = frozenset({"chunking_strategy"})
    unsupported: ClassVar[dict[str, str]] = dict.fromkeys(
        ("known_speaker_names", "known_speaker_references"), _SPEAKERS
    )

    model: str | None = None
    """By default, the first speech model."""
    language: str | None = None
    """The language that is spoken, such as `en`. By default it is detected."""
    languages: Annotated[list[str], _LISTED] = []
    """Those among which it is detected."""
    prompt: str = ""
    """Text in the wanted style, or with the names that will come up."""
    keywords: Annotated[list[str], _LISTED] = []
    """They are added to the prompt."""
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    temperature: float = Field(0, ge=0, le=1)
    timestamp_granularities: Annotated[list[Literal["segment", "word"]], _LISTED] = []
    """`word` is refused."""
    include: Annotated[list[Literal["logprobs"]], _LISTED] = []
    stream: bool = False
    user: str | None = None
    """Who the request is for. It labels the request's usage, and has no effect on the reply."""

    def task(self, served: ServedModel, key_name: str, *, translates: bool) -> SpeechTask:
        assert served.whisper is not None
        if "word" in self.timestamp_granularities:
            raise InvalidRequest(
                "Times for each word are not supported. Ask for 'segment'.", "timestamp_granularities"
            )
        if self.stream and self.response_format not in ("json", "text"):
            raise InvalidRequest("A stream has only text. Ask for 'json', or do not stream.", "stream")
        if self.language and self.languages:
            raise InvalidRequest("Give 'language' or 'languages', not both.", "languages")
        param, given = ("language", [self.language]) if self.language else ("languages", self.languages)
        return SpeechTask(
            key_name=key_name,
            translates=translates,
            languages=[served.whisper.language_of(each, param) for each in given],
            hint=" ".join([self.prompt.strip(), ", ".join(self.keywords)]),
            temperature=self.temperature,
        )

    def without_effect(self) -> list[str]:
        kind = "json" if self.stream else self.response_format
        names = {
            "include": self.include and kind != "json",
            "timestamp_granularities": self.timestamp_granularities and kind in ("json", "text"),
        }
        return [*self.ignored, *(name for name, ignored in names.items() if ignored)]


class _Writer(FramingOf[Segment]):
    """A transcription in each format, or as events."""

    media_type = EVENT_STREAM

    def __init__(self, run: Transcription, form: SpeechForm, served: ServedModel) -> None:
        self._run, self._form, self._bytes = run, form, served.text.tokenizer.token_bytes
        self.segments: list[Segment] = []

    def frame(self, delta: Segment) -> bytes:
        text = delta.text if self.segments else delta.text.lstrip()
        self.segments.append(delta)
        return event(encode({"type": "transcript.text.delta", "delta": text, **self._logprobs([delta])}))

    def failure(self, error: ForebayError) -> bytes:
        return event(openai_body(error)) + DONE

    def ending(self) -> bytes:
        read, written = self._run.used.input_tokens, self._run.used.output_tokens
        usage = {"input_tokens": read, "output_tokens": written, "total_tokens": read + written}
        done = {"type": "transcript.text.done", **self._plain(), "usage": {"type": "tokens", **usage}}
        return event(encode(done)) + DONE

    def whole(self, duration_s: float, *, translates: bool) -> Response:
        usage = {"usage": {"type": "duration", "seconds": self._run.used.audio_seconds}}
        match self._form.response_format:
            case "json":
                return json_reply(self._plain() | usage)
            case "text":
                return PlainTextResponse(f"{self._text()}\n")
            case "srt":
                cues = (f"{at + 1}\n{_cue(each, ',')}" for at, each in enumerate(self.segments))
                return PlainTextResponse("".join(cues))
            case "vtt":
                cues = (_cue(each, ".") for each in self.segments)
                return Response(f"WEBVTT\n\n{''.join(cues)}", media_type="text/vtt")
        about = {
            "task": "translate" if translates else "transcribe",
            "language": LANGUAGES["en" if translates else self._run.language],
            "duration": round(duration_s, 2),
        }
        segments = [_described(at, each) for at, each in enumerate(self.segments)]
        return json_reply(about | {"text": self._text(), "segments": segments} | usage)

    def _text(self) -> str:
        return "".join(segment.text for segment in self.segments).lstrip()

    def _plain(self) -> dict[str, Any]:
        languages = [{"code": self._run.language}] if self.segments else []
        return {"text": self._text(), "languages": languages, **self._logprobs(self.segments)}

    def _logprobs(self, segments: Sequence[Segment]) -> dict[str, Any]:
        if not self._form.include:
            return {}
        tokens = (
            (self._bytes[token_id], logprob)
            for segment in segments
            for token_id, logprob in zip(segment.span.token_ids, segment.span.logprobs, strict=True)
        )
        rows = [{"token": raw.decode(errors="replace"), "bytes": [*raw], "logprob": it} for raw, it in tokens]
        return {"logprobs": rows}


def _described(number: int, segment: Segment) -> dict[str, Any]:
    return {
        "id": number,
        "seek": round(segment.piece_start_s * 100),
        "start": segment.start_s,
        "end": segment.end_s,
        "text": segment.text,
        "tokens": segment.span.token_ids,
        "temperature": segment.heard.temperature,
        "avg_logprob": segment.heard.avg_logprob,
        "compression_ratio": segment.heard.compression_ratio,
        "no_speech_prob": segment.heard.no_speech_prob,
    }


def _cue(segment: Segment, point: Literal[",", "."]) -> str:
    """SubRip's, with a decimal comma, or WebVTT's, whose text is markup."""

    def spelt(time_s: float) -> str:
        seconds, ms = divmod(round(time_s * 1000), 1000)
        return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}{point}{ms:03}"

    text = " ".join(segment.text.split())
    text = html.escape(text, quote=False) if point == "." else text.replace("-->", "→")
    return f"{spelt(segment.start_s)} --> {spelt(segment.end_s)}\n{text}\n\n"


class _Stream(StreamedReply):
    held: ExitStack  # the recording, which outlives the route

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self.held:
            await super().__call__(scope, receive, send)


async def _answer(service: Service, request: Request, *, translates: bool) -> Response:
    live, key_name = service.live(), request.state.key_name
    service.named(None, "transcribe")  # with no speech model, the upload is not read
    with ExitStack() as held:
        recording = held.enter_context(service.recordings.open(key_name))
        limit = FormLimit(live.limits.audio_bytes, "limits.audio_bytes", _HOW)
        fields = (await receive_form(request, recording, limit, live.limits.body_timeout_s)).fields
        # A page's form sends its empty fields too.
        form = SpeechForm.parse({name: value for name, value in fields.items() if value != ""})
        if tab := current_tab.get():
            tab.name_user(fields)
        served = model_for(service, request, form.model, "transcribe")
        run = service.transcription(form.task(served, key_name, translates=translates), served, recording)
        name_ignored(request, [*form.without_effect(), *["prompt.start"] * run.hint_is_cut])
        writer = _Writer(run, form, served)
        async with WhileConnected(request.receive):
            await recording.decode()
            if not form.stream:
                await run.run(writer.segments.append)
                return writer.whole(recording.duration_s, translates=translates)
        reply = _Stream(run, writer, live)
        reply.held = held.pop_all()
        return reply


def router(service: Service) -> APIRouter:
    routes = APIRouter(prefix="/v1/audio", tags=["OpenAI"], default_response_class=Response)
    events = (EVENT_STREAM, "With `stream`: transcript.text.delta events, then transcript.text.done.")
    described = describe(reply=dict[str, Any], stream=events, error=OpenAIError)
    schema: dict[str, Any] = SpeechForm.model_json_schema() | {"required": ["file"]}
    schema["properties"]["file"] = {"type": "string", "format": "binary"}
    body = {"required": True, "content": {"multipart/form-data": {"schema": schema}}}
    texts = {kind: {"schema": {"type": "string"}} for kind in ("text/plain", "text/vtt")}
    success = {"content": described["responses"]["200"]["content"] | texts}
    operation = {"requestBody": body, "responses": described["responses"] | {"200": success}}

    @routes.post("/transcriptions", openapi_extra=operation)
    async def transcribe(request: Request) -> Response:
        """Write down a recording's speech in its own language."""
        return await _answer(service, request, translates=False)

    @routes.post("/translations", openapi_extra=operation)
    async def translate(request: Request) -> Response:
        """Write down a recording's speech in English."""
        return await _answer(service, request, translates=True)

    return routes
