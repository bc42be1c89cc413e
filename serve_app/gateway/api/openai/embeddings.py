"""`POST /v1/embeddings`."""

import json
import sys
import time
from base64 import b64encode
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import ml_dtypes
import numpy as np
from fastapi import APIRouter, Request
from msgspec import Struct
from msgspec.json import encode
from pydantic import Field
from starlette.responses import Response

from serve_app.core.errors import InvalidRequest
from serve_app.core.prompt import Chat
from serve_app.gateway.api.http.body import name_ignored, read_body
from serve_app.gateway.api.http.connection import WhileConnected
from serve_app.gateway.api.http.errors import OpenAIError
from serve_app.gateway.api.http.exchange import json_reply, model_for
from serve_app.gateway.api.http.fields import Integer, Texts, each_text
from serve_app.gateway.api.http.openapi import describe
from serve_app.gateway.api.openai.chat_request import Messages, TemplateFields
from serve_app.gateway.api.openai.options import check_model_named
from serve_app.gateway.api.openai.replies import new_id
from serve_app.gateway.frontend.embedding import EmbedOptions
from serve_app.gateway.frontend.service import Service
from serve_app.gateway.frontend.task import Embeddings

NumberType = Literal["float32", "float16", "bfloat16", "fp8_e4m3", "fp8_e5m2"]
ByteOrder = Literal["native", "big", "little"]

_TYPES = {
    "float32": np.float32,
    "float16": np.float16,
    "bfloat16": ml_dtypes.bfloat16,
    "fp8_e4m3": ml_dtypes.float8_e4m3fn,
    "fp8_e5m2": ml_dtypes.float8_e5m2,
}
_BYTES = ("application/octet-stream", "With `bytes` or `bytes_only`: the vectors, end to end.")
_MOST_IN_HEADER = 128  # each takes about 100 bytes, and HAProxy holds 15 KiB of headers


class EmbeddingsRequest(TemplateFields):
    """Give `input` or `messages`."""

    tolerant: ClassVar[bool] = True
    # To ignore one of these would give other vectors than the client asked for.
    unsupported: ClassVar[dict[str, str]] = {
        **dict.fromkeys(("input_type", "instruction"), "Use 'prompt_name', or put a prefix in each input."),
        "output_dtype": "Use 'embed_dtype'.",
        "normalize": "Use 'use_activation'.",
        "chat_template": "Set it in the server's config.",
        "truncation_side": "A long text always loses its end.",
    }

    input: Texts | None = None
    messages: Messages | None = None
    """One conversation, embedded as the model's chat template writes it."""
    model: str | None = None
    """By default, the first embedding model."""
    encoding_format: Literal["float", "base64", "bytes", "bytes_only"] = "float"
    """`bytes` describes the reply in a `metadata` header."""
    embed_dtype: NumberType = "float32"
    endianness: ByteOrder = "little"
    prompt_name: str | None = None
    """The model's prompt that goes before each text. By default its `default_prompt_name`; "" is none."""
    dimensions: Integer | None = Field(None, ge=1, le=2**31 - 1)
    """The size of each vector. Only a Matryoshka model gives fewer than its own."""
    use_activation: bool | None = None
    """Whether vectors are scaled to length 1. By default the model's own files decide."""
    truncate_prompt_tokens: Integer | None = Field(None, ge=-1)
    """Keep only this many of each input's first tokens. -1 keeps as many as fit."""
    padding: Literal["do_not_pad"] = "do_not_pad"
    add_special_tokens: bool | None = None
    """By default true for an input, and false for messages, whose template writes its own."""
    add_generation_prompt: bool = False
    cache_salt: str | None = None
    user: str | None = None
    """Who the request is for. It labels the request's usage, and has no effect on the reply."""

    @property
    def ignored(self) -> list[str]:
        unused = {"embed_dtype", "endianness"} if self.encoding_format == "float" else set()
        if self.messages is None:
            unused |= TemplateFields.wire_names()
        if self.input is None or not all(isinstance(each, str) for each in each_text(self.input)[:1]):
            unused.add("prompt_name")
        return [*super().ignored, *sorted(unused & self.model_fields_set)]

    @property
    def binary(self) -> bool:
        return self.encoding_format in ("bytes", "bytes_only")

    def inputs(self) -> list[str | list[int]] | list[Chat]:
        if self.messages is None:
            if self.input is None:
                raise InvalidRequest("'input' is required.", "input")
            return each_text(self.input)
        if self.input is not None:
            raise InvalidRequest("Give either 'input' or 'messages'.", "input")
        return [self.chat(self.messages)]


class Embedding(Struct):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class EmbeddingsUsage(Struct):
    prompt_tokens: int
    total_tokens: int


class EmbeddingsReply(Struct):
    object: Literal["list"]
    model: str
    data: list[Embedding]
    usage: EmbeddingsUsage


def packed(vectors: Sequence[Sequence[float]], kind: NumberType, order: ByteOrder) -> list[bytes]:
    exact = np.array(vectors, np.float32)
    with np.errstate(over="ignore", invalid="ignore"):
        rows = exact.astype(_TYPES[kind])
    if (np.isfinite(exact) & ~np.isfinite(rows)).any():
        raise InvalidRequest(
            f"A vector holds a number that is too large for {kind}. Ask for a wider 'embed_dtype'.",
            "embed_dtype",
        )
    if order not in ("native", sys.byteorder):
        rows = rows.view(f"u{rows.itemsize}").byteswap()
    return [row.tobytes() for row in rows]


async def _embed(service: Service, body: EmbeddingsRequest, key_name: str) -> Embeddings:
    inputs = body.inputs()
    if body.encoding_format == "bytes" and len(inputs) > _MOST_IN_HEADER:
        raise InvalidRequest(
            f"A 'bytes' reply's header lists {_MOST_IN_HEADER} vectors. Send fewer, or use 'bytes_only'.",
            "input",
        )
    options = EmbedOptions(
        keep_tokens=body.truncate_prompt_tokens,
        special=body.messages is None if body.add_special_tokens is None else body.add_special_tokens,
        prompt_name=body.prompt_name if isinstance(inputs[0] if inputs else "", str) else "",
        dimensions=body.dimensions,
        unit_length=body.use_activation,
        salt=body.cache_salt,
    )
    return await service.embed(inputs, options, model=body.model or None, key_name=key_name, method="pooled")


def _unread(service: Service, body: EmbeddingsRequest, key_name: str) -> list[str]:
    if not body.messages:
        return []
    return service.served(body.model or None, key_name, "embed").family.unread(body.chat(body.messages))


def _as_json(body: EmbeddingsRequest, result: Embeddings) -> EmbeddingsReply:
    vectors: list[list[float]] | list[str] = result.vectors
    if body.encoding_format == "base64":
        rows = packed(result.vectors, body.embed_dtype, body.endianness)
        vectors = [b64encode(row).decode() for row in rows]
    data = [Embedding("embedding", index, vectors[index]) for index in range(len(vectors))]
    usage = EmbeddingsUsage(result.prompt_tokens, result.prompt_tokens)
    return EmbeddingsReply("list", result.model, data, usage)


def _as_bytes(body: EmbeddingsRequest, result: Embeddings) -> Response:
    rows = packed(result.vectors, body.embed_dtype, body.endianness)
    response = Response(b"".join(rows), media_type=_BYTES[0])
    if body.encoding_format == "bytes":
        shape, size = [len(result.vectors[0])], len(rows[0])
        form = {"embed_dtype": body.embed_dtype, "endianness": body.endianness, "shape": shape}
        metadata = {
            "id": new_id("embd-"),
            "created": int(time.time()),
            "model": result.model,
            "data": [
                {"index": at, "start": at * size, "end": (at + 1) * size, **form} for at in range(len(rows))
            ],
            "usage": {"prompt_tokens": result.prompt_tokens, "total_tokens": result.prompt_tokens},
        }
        response.headers["metadata"] = json.dumps(metadata, separators=(",", ":"))  # all ASCII
    return response


async def run_body(service: Service, document: dict[str, Any], key_name: str) -> tuple[bytes, list[str]]:
    """The reply to a body that came in a batch, and the names of its fields that had no effect."""
    if (body := EmbeddingsRequest.parse(document)).binary:
        raise InvalidRequest("A batch's results are JSON. Ask for 'float' or 'base64'.", "encoding_format")
    result = await _embed(service, body, key_name)
    return encode(_as_json(body, result)), [*body.ignored, *_unread(service, body, key_name)]


def router(service: Service) -> APIRouter:
    routes = APIRouter(tags=["OpenAI"], default_response_class=Response)
    operation = describe(EmbeddingsRequest, EmbeddingsReply, stream=_BYTES, error=OpenAIError)

    @routes.post("/v1/embeddings", openapi_extra=operation)
    async def create_embeddings(request: Request) -> Response:
        """Embed one text or several, or a conversation."""
        body = await read_body(request, service.live().limits, EmbeddingsRequest.parse)
        check_model_named(body.model, service.live().http)
        model_for(service, request, body.model, "embed")
        name_ignored(request, _unread(service, body, request.state.key_name))
        async with WhileConnected(request.receive):
            result = await _embed(service, body, request.state.key_name)
        return _as_bytes(body, result) if body.binary else json_reply(_as_json(body, result))

    return routes
