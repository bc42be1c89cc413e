"""`GET /v1/models`, which answers from the config and so wakes no model.

Anthropic's API has the same path, so its clients are answered here too, in its shape.
"""

import re
import time
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Literal

from fastapi import APIRouter, Request
from msgspec import Struct
from starlette.responses import Response

from serve_app.core.errors import InvalidRequest, ModelNotFound
from serve_app.gateway.api.http.errors import OpenAIError
from serve_app.gateway.api.http.exchange import json_reply
from serve_app.gateway.api.http.gate import ANTHROPIC_HEADER
from serve_app.gateway.api.http.openapi import describe
from serve_app.gateway.frontend.keys import check_access, may_use
from serve_app.gateway.frontend.names import Named
from serve_app.gateway.frontend.service import Service


class ModelCard(Struct):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    task: Literal["generate", "embed", "rerank", "transcribe"]
    max_model_len: int
    root: str  # the model's own name, where `id` is an alias
    parent: str | None  # an adapter's base model
    awake: bool  # if not, a request waits while a replica wakes or starts


class ModelList(Struct):
    object: Literal["list"]
    data: list[ModelCard]


class AnthropicModel(Struct):
    type: Literal["model"]
    id: str
    display_name: str
    created_at: datetime
    lifecycle: Literal["active"]
    max_input_tokens: int

    @classmethod
    def of(cls, card: ModelCard) -> "AnthropicModel":
        created_at = datetime.fromtimestamp(card.created, UTC)
        return cls("model", card.id, card.id, created_at, "active", card.max_model_len)


class AnthropicPage(Struct):
    data: list[AnthropicModel]
    has_more: bool
    first_id: str | None
    last_id: str | None


def _is_anthropics(request: Request) -> bool:
    return ANTHROPIC_HEADER.decode() in request.headers


def _anthropic_page(cards: list[ModelCard], query: Mapping[str, str]) -> AnthropicPage:
    """Only the models that its Messages API can use."""
    models = [AnthropicModel.of(card) for card in cards if card.task == "generate"]
    positions = {model.id: position for position, model in enumerate(models)}
    for name in ("after_id", "before_id"):
        if name in query and query[name] not in positions:
            raise InvalidRequest(f"'{name}' must be the id of a listed model.", name)
    if not re.fullmatch(r"[1-9][0-9]{0,2}|1000", limit := query.get("limit", "1000")):
        raise InvalidRequest("'limit' must be a number from 1 to 1000.", "limit")
    start = positions[query["after_id"]] + 1 if "after_id" in query else 0
    rest = models[start : positions.get(query.get("before_id", ""))]
    page = rest[-int(limit) :] if "before_id" in query else rest[: int(limit)]
    return AnthropicPage(page, len(page) < len(rest), *((page[0].id, page[-1].id) if page else (None, None)))


def router(service: Service) -> APIRouter:
    routes = APIRouter(tags=["OpenAI"], default_response_class=Response)
    started = int(time.time())

    def entry(name: str, named: Named) -> ModelCard:
        model, parent = named.model, named.model.name if named.adapter else None
        tokens, awake = service.context_tokens(model.name), service.backend.is_awake(model.name)
        return ModelCard(name, "model", started, "forebay", model.task, tokens, named.name, parent, awake)

    @routes.get("/v1/models", openapi_extra=describe(reply=ModelList, error=OpenAIError))
    async def list_models(request: Request) -> Response:
        """Each model under its name and its aliases, and then the adapters, in the config's order."""
        names = [name for model in service.settings.models for name in model.names if "*" not in name]
        served = ((name, service.names.require(name)) for name in (*names, *service.live().adapters))
        live, key_name = service.live(), request.state.key_name
        entries = [entry(name, named) for name, named in served if may_use(live, key_name, named)]
        if _is_anthropics(request):
            return json_reply(_anthropic_page(entries, request.query_params))
        return json_reply(ModelList("list", entries))

    @routes.get("/v1/models/{name:path}", openapi_extra=describe(reply=ModelCard, error=OpenAIError))
    async def retrieve_model(request: Request, name: str) -> Response:
        """One model, by its name."""
        check_access(service.live(), request.state.key_name, named := service.names.find(name))
        if named is None:
            raise ModelNotFound(
                f"The model '{name[:100]}' is not served here. /v1/models lists those that are."
            )
        card = entry(name if name in named.model.aliases else named.name, named)
        return json_reply(AnthropicModel.of(card) if _is_anthropics(request) else card)

    return routes
