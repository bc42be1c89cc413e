"""A service whose engine serves a cross-encoder."""

from contextlib import asynccontextmanager

import pytest

from serve_app.config.live import LiveSettings
from serve_app.config.settings import Settings
from serve_app.engines import create_engine
from serve_app.gateway.frontend.reranking import ScoreOptions
from serve_app.local import local_service

CROSS_ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "What does a forebay do?"
DOCUMENTS = ["鱻 naïve café", "A forebay holds water ahead of the turbines.", "", "Gates and weirs. " * 300]
PAIRS = [*((QUERY, document) for document in DOCUMENTS), ("why " * 700, "because " * 400)]


@asynccontextmanager
async def rerank_service(model):
    async with local_service(Settings(models=[model]), LiveSettings(), create_engine) as service:
        yield service


async def assert_scores(service, expected, tolerance=1e-3):
    scores = await service.score(PAIRS, ScoreOptions(), model=None, key_name="ana")
    assert scores.values == pytest.approx(expected, abs=tolerance)
