"""Reranking and embedding on the Transformers engine, against sentence-transformers and Cohere's SDK."""

import cohere
import pytest

from serve_app.config.model import ModelSettings
from serve_app.core.errors import StartFailed
from serve_app.gateway.api.app import create_app
from serve_app.gateway.frontend.embedding import EmbedOptions
from serve_app.gateway.frontend.reranking import ScoreOptions
from serve_app.gateway.frontend.served_model import load_served_model
from tests.support.local import serve_http
from tests.support.real_models import MINILM, SMOL
from tests.support.rerank_contract import (
    CROSS_ENCODER,
    DOCUMENTS,
    PAIRS,
    QUERY,
    assert_scores,
    rerank_service,
)


async def test_scores_equal_cross_encoders_and_coheres_sdk_reads_them():
    from sentence_transformers import CrossEncoder

    expected = CrossEncoder(CROSS_ENCODER).predict(PAIRS).tolist()
    model = {"model": CROSS_ENCODER, "engine": "transformers", "task": "rerank"}
    async with rerank_service(model) as service, serve_http(create_app(service)) as url:
        await assert_scores(service, expected)
        for client_class in (cohere.AsyncClient, cohere.AsyncClientV2):
            async with client_class(api_key="any", base_url=url) as client:
                reply = await client.rerank(model=CROSS_ENCODER, query=QUERY, documents=DOCUMENTS, top_n=1)
            [best] = reply.results
            assert (best.index, best.relevance_score) == (1, pytest.approx(expected[1], abs=1e-3))


def test_an_embedding_model_is_not_taken_for_a_reranker():
    with pytest.raises(StartFailed, match="not a cross-encoder"):
        load_served_model(ModelSettings(model=MINILM, task="rerank"))


async def test_a_default_prompt_and_fewer_dimensions_give_sentence_transformers_vectors(tmp_path):
    from sentence_transformers import SentenceTransformer

    saved = SentenceTransformer(MINILM, prompts={"query": "query: ", "passage": "passage: "})
    saved.default_prompt_name = "passage"
    saved.save(str(tmp_path))
    reference = SentenceTransformer(str(tmp_path))
    model = {"model": str(tmp_path), "engine": "transformers", "task": "embed", "matryoshka": True}
    async with rerank_service(model) as service:
        for name, size in ((None, None), ("query", 32)):
            options = EmbedOptions(prompt_name=name, dimensions=size)
            given = await service.embed([QUERY], options, model=None, key_name="ana", method="pooled")
            expected = reference.encode(QUERY, prompt_name=name, truncate_dim=size, normalize_embeddings=True)
            assert given.vectors[0] == pytest.approx(expected.tolist(), abs=1e-4)


async def test_a_language_model_with_a_template_scores_as_cross_encoder_does(tmp_path):
    from sentence_transformers import CrossEncoder
    from transformers import AutoTokenizer, LlamaConfig, LlamaForSequenceClassification

    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    tokenizer.chat_template = (
        "<|im_start|>{{ messages[0].content }}\nQ: "
        "{{ (messages | selectattr('role', 'eq', 'query') | first).content }}\nD: "
        "{{ (messages | selectattr('role', 'eq', 'document') | first).content }}<|im_end|>\nRelevant:"
    )
    tokenizer.pad_token = "<|endoftext|>"
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = LlamaConfig(
        **sizes, vocab_size=len(tokenizer), num_labels=1, pad_token_id=0, initializer_range=0.3
    )
    for part in (tokenizer, LlamaForSequenceClassification(config)):
        part.save_pretrained(tmp_path / "base")
    reference = CrossEncoder(str(tmp_path / "base"), prompts={"judge": "Judge."}, default_prompt_name="judge")
    reference.save(str(tmp_path / "saved"))

    model = {"model": str(tmp_path / "saved"), "engine": "transformers", "task": "rerank"}
    async with rerank_service(model) as service:
        scores = await service.score(PAIRS[:2], ScoreOptions(), model=None, key_name="ana")
    assert scores.values == pytest.approx(reference.predict(PAIRS[:2]).tolist(), abs=1e-4)


async def test_a_language_model_that_embeds_messages_gives_sentence_transformers_vectors(tmp_path):
    from sentence_transformers import SentenceTransformer
    from transformers import AutoTokenizer, LlamaConfig, LlamaModel

    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = LlamaConfig(**sizes, vocab_size=len(tokenizer), initializer_range=0.3)
    for part in (tokenizer, LlamaModel(config)):
        part.save_pretrained(tmp_path / "base")
    SentenceTransformer(str(tmp_path / "base"), prompts={"query": "Find it."}).save(str(tmp_path / "saved"))
    reference = SentenceTransformer(str(tmp_path / "saved"))
    assert "message" in reference.modalities

    model = {"model": str(tmp_path / "saved"), "engine": "transformers", "task": "embed"}
    async with rerank_service(model) as service:
        for name in (None, "query"):
            options = EmbedOptions(prompt_name=name)
            given = await service.embed([QUERY], options, model=None, key_name="ana", method="pooled")
            expected = reference.encode(QUERY, prompt_name=name)
            assert given.vectors[0] == pytest.approx(expected.tolist(), abs=1e-4)
