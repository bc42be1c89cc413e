"""Reranking as Cohere, Jina and vLLM serve it, and vLLM's `/score`."""

import time
from collections.abc import Sequence
from secrets import token_hex
from typing import Annotated, ClassVar, Literal

from fastapi import APIRouter, Request
from msgspec import UNSET, Struct, UnsetType
from pydantic import Field
from starlette.responses import Response

from serve_app.core.errors import InvalidRequest
from serve_app.gateway.api.http.body import read_body
from serve_app.gateway.api.http.connection import WhileConnected
from serve_app.gateway.api.http.errors import OpenAIError
from serve_app.gateway.api.http.exchange import json_reply, model_for
from serve_app.gateway.api.http.fields import FIRST_ERROR, Body, Integer, LenientBody, Strings, described_as
from serve_app.gateway.api.http.openapi import describe
from serve_app.gateway.frontend.checks import check_document_count
from serve_app.gateway.frontend.reranking import ScoreOptions
from serve_app.gateway.frontend.service import Service
from serve_app.gateway.frontend.task import Scores

OneOrMore = Annotated[str | Strings, described_as("a string or a list of strings")]


class TextDocument(LenientBody):
    text: str


class ScoringFields(Body):
    tolerant: ClassVar[bool] = True
    hints: ClassVar[frozenset[str]] = frozenset({"priority", "request_id"})
    unsupported: ClassVar[dict[str, str]] = {
        "rank_fields": "Send each document as one string.",
        "max_chunks_per_doc": "Split long documents before you send them.",
        "truncation_side": "A long text always loses its end.",
    }

    model: str | None = None
    """By default, the first reranking model."""
    user: str | int | None = None
    """Who the request is for. It labels the request's usage, and has no effect on the reply."""
    max_tokens_per_query: Integer = Field(0, ge=0)
    """0 is no limit but the context."""
    max_tokens_per_doc: Integer = Field(0, ge=0)
    truncate_prompt_tokens: Integer = Field(-1, ge=-1)
    """The most tokens in a pair. -1 is the context."""
    instruction: str | None = None
    """For a model whose template takes one."""
    use_activation: bool = True
    """If false, a score is the model's logit."""
    cache_salt: str | None = None

    async def scores(self, service: Service, request: Request, pairs: Sequence[tuple[str, str]]) -> Scores:
        name = model_for(service, request, self.model, "rerank").settings.name
        options = ScoreOptions(
            query_tokens=self.max_tokens_per_query,
            document_tokens=self.max_tokens_per_doc,
            pair_tokens=max(self.truncate_prompt_tokens, 0),
            instruction=self.instruction,
            activated=self.use_activation,
            salt=self.cache_salt,
        )
        async with WhileConnected(request.receive):
            return await service.score(pairs, options, model=name, key_name=request.state.key_name)


class RerankRequest(ScoringFields):
    query: str
    documents: Annotated[
        str | Annotated[list[str | TextDocument], FIRST_ERROR],
        described_as('a list of strings, or of objects such as {"text": "..."}'),
    ]
    top_n: Integer = Field(0, ge=0)
    """0 returns all."""
    return_documents: bool = True


class ScoreRequest(ScoringFields):
    """One query with many documents, or as many of each. Each side has several names."""

    queries: OneOrMore | None = None
    documents: OneOrMore | None = None
    items: OneOrMore | None = None
    text_1: OneOrMore | None = None
    text_2: OneOrMore | None = None
    data_1: OneOrMore | None = None
    data_2: OneOrMore | None = None

    def side(self, *names: str) -> list[str]:
        given = [value for name in names if (value := getattr(self, name)) is not None]
        if len(given) != 1:
            raise InvalidRequest(f"Give exactly one of: {', '.join(names)}.", names[0])
        return [given[0]] if isinstance(given[0], str) else list(given[0])


class Document(Struct):
    text: str


class Ranked(Struct, omit_defaults=True):
    index: int
    relevance_score: float
    document: Document | UnsetType
    truncated: bool = False  # the model read only part of this pair


class Meta(Struct):
    warnings: list[str]


class ScoreUsage(Struct):
    prompt_tokens: int
    total_tokens: int


class RerankReply(Struct):
    id: str
    model: str
    results: list[Ranked]
    usage: ScoreUsage
    meta: Meta | UnsetType


class Score(Struct, omit_defaults=True):
    index: int
    object: Literal["score"]
    score: float
    truncated: bool = False


class ScoreReply(Struct):
    id: str
    object: Literal["list"]
    created: int
    model: str
    data: list[Score]
    usage: ScoreUsage


def _meta(scores: Scores) -> Meta | UnsetType:
    """Cohere's place for warnings. It also tells of documents that `top_n` leaves out."""
    if not (cut := [str(at) for at, truncated in enumerate(scores.truncated) if truncated]):
        return UNSET
    return Meta([f"Too long, and truncated before they were scored: the pairs with index {', '.join(cut)}."])


def router(service: Service) -> APIRouter:
    routes = APIRouter(tags=["Reranking"], default_response_class=Response)

    async def rerank(request: Request) -> Response:
        """Order documents by how well each answers the query, best first."""
        body = await read_body(request, service.live().limits, RerankRequest.parse)
        given = [body.documents] if isinstance(body.documents, str) else body.documents
        check_document_count(len(given), service.live().limits)
        texts = [each if isinstance(each, str) else each.text for each in given]
        scores = await body.scores(service, request, [(body.query, text) for text in texts])
        best = sorted(range(len(texts)), key=scores.values.__getitem__, reverse=True)[: body.top_n or None]
        shown = [Document(text) if body.return_documents else UNSET for text in texts]
        results = [Ranked(at, scores.values[at], shown[at], scores.truncated[at]) for at in best]
        usage = ScoreUsage(scores.prompt_tokens, scores.prompt_tokens)
        return json_reply(RerankReply(f"rerank-{token_hex(12)}", scores.model, results, usage, _meta(scores)))

    async def score(request: Request) -> Response:
        """Score pairs of texts, in the order given."""
        body = await read_body(request, service.live().limits, ScoreRequest.parse)
        queries = body.side("queries", "text_1", "data_1")
        documents = body.side("documents", "items", "text_2", "data_2")
        check_document_count(len(documents), service.live().limits)
        if len(queries) not in (1, len(documents)):
            raise InvalidRequest(
                f"There are {len(queries)} queries for {len(documents)} documents. Give one, or as many.",
                "queries",
            )
        pairs = [(queries[at % len(queries)], document) for at, document in enumerate(documents)]
        scores = await body.scores(service, request, pairs)
        data = [Score(at, "score", value, scores.truncated[at]) for at, value in enumerate(scores.values)]
        usage = ScoreUsage(scores.prompt_tokens, scores.prompt_tokens)
        return json_reply(
            ScoreReply(f"score-{token_hex(12)}", "list", int(time.time()), scores.model, data, usage)
        )

    for path in ("/v1/rerank", "/rerank", "/v2/rerank"):
        routes.post(path, openapi_extra=describe(RerankRequest, RerankReply, error=OpenAIError))(rerank)
    for path in ("/score", "/v1/score"):
        routes.post(path, openapi_extra=describe(ScoreRequest, ScoreReply, error=OpenAIError))(score)
    return routes
