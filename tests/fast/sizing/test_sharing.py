"""The shares of models that are served together, and `forebay plan` for several."""

import json

import pytest
import yaml
from typer.testing import CliRunner

from serve_app.cli.main import app
from serve_app.config.file import parse_config
from serve_app.config.model import ModelSettings
from serve_app.core.gpus import Footprint
from serve_app.sizing.footprint import footprint
from serve_app.sizing.memory import GIB
from tests.support.architectures import QWEN3_8B, decoder, qwen3

L4 = 22 * GIB
CHAT = qwen3(36, 2560, 32, 9728, tie_word_embeddings=True)
SMALL = decoder("llama", 30, 576, 9, 3, 1536, 49152, 8192, tie_word_embeddings=True)
EMBEDDER = decoder("bert", 6, 384, 12, 12, 1536, 30522, 512)
RERANKER = EMBEDDER | {"architectures": ["BertForSequenceClassification"]}


@pytest.fixture
def folder(tmp_path):
    def save(name, config):
        (tmp_path / name).mkdir(exist_ok=True)
        (tmp_path / name / "config.json").write_text(json.dumps(config))
        return str(tmp_path / name)

    return save


@pytest.fixture
def sized(folder):
    def size(config, gpu_bytes=L4, neighbours=2, **settings):
        model = ModelSettings(model=folder("model", config), gpus_per_replica=1, **settings)
        return footprint(model, gpu_bytes, neighbours)

    return size


def test_a_model_alone_leaves_all_to_vllm(sized):
    assert sized(SMALL, neighbours=0) == Footprint()


def test_a_chat_model_an_embedder_and_a_reranker_are_awake_on_one_l4(sized):
    chat, small = sized(CHAT), [sized(EMBEDDER, task="embed"), sized(RERANKER, task="rerank")]

    assert 0.75 <= chat.share <= 1 - sum(each.share for each in small)
    assert chat.weight_bytes + chat.kv_bytes < chat.usable_share * L4 < chat.share * L4 - GIB


@pytest.mark.parametrize("engine", ["vllm", "transformers"])
def test_small_generators_share(sized, engine):
    assert sized(SMALL, engine=engine).share < 0.25


def test_sleepers_never_take_the_room_of_one_context(sized):
    tight = sized(QWEN3_8B, L4, 50, context_tokens=8192)

    assert tight.share > 0.85 and tight.kv_bytes > 8192 * 144 * 1024
    assert sized(QWEN3_8B, L4, 50).usable_share == 0, "it needs the whole GPU, which vLLM then measures"


def test_a_users_own_sizes_are_kept_and_counted(sized):
    fraction = sized(SMALL, vllm={"gpu_memory_utilization": 0.6})
    cache = sized(SMALL, vllm={"kv_cache_memory_bytes": 10 * GIB})

    assert 0.6 < fraction.share < 0.7 and not fraction.kv_bytes
    assert 11 * GIB < cache.share * L4 < 15 * GIB


def test_what_cannot_be_sized_or_read_takes_a_whole_gpu(sized, tmp_path):
    assert sized(SMALL | {"model_type": "new"}).share == 1
    assert footprint(ModelSettings(model=str(tmp_path / "absent")), L4, 2).share == 1


def test_a_plan_for_several_counts_gpus_and_writes_one_config(folder):
    models = {"chat": CHAT, "coder": CHAT, "embedder": EMBEDDER, "reranker": RERANKER}
    words = ["plan", *(folder(*each) for each in models.items()), "--gpu", "L4"]

    result = CliRunner().invoke(app, words, catch_exceptions=False)

    config = parse_config(yaml.safe_load(result.stdout))
    assert [model.task for model in config.settings.models] == ["generate", "generate", "embed", "rerank"]
    assert {config.live.scaling_of(name).min_replicas for name in models} == {0}
    assert "GPUs needed: 2 with every model awake" in result.stdout
    assert "GPUs needed: 1 if they take turns" in result.stdout
    assert "same name" in CliRunner().invoke(app, [*words, words[1]]).stderr

    always = CliRunner().invoke(app, ["plan", *words[3:], "--min-replicas", "3"], catch_exceptions=False)
    assert "GPUs needed: 3 with every model awake" in always.stdout  # a model's replicas do not share one
