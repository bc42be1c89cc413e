"""`forebay serve A B C`, up to the point where Ray would start."""

import json
import os
import shlex

import pytest
import yaml
from typer.testing import CliRunner

from serve_app.cli.main import app
from serve_app.cli.serve import run
from serve_app.cli.up.machine import Gpus
from serve_app.config.file import parse_config
from serve_app.core.errors import ConfigError

CONFIGS = {
    "chat": {"max_position_embeddings": 32768},
    "reranker": {"max_position_embeddings": 512, "architectures": ["BertForSequenceClassification"]},
}


@pytest.fixture
def printed(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(run, "nvidia_gpus", lambda: Gpus(["NVIDIA L4"]))
    monkeypatch.chdir(tmp_path)
    for name, config in CONFIGS.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(config))

    def print_config(line):
        words = ["serve", *shlex.split(line), "--print-config"]
        return parse_config(yaml.safe_load(CliRunner().invoke(app, words, catch_exceptions=False).stdout))

    return print_config


def test_each_model_has_its_own_task_and_context_and_may_rest(printed):
    config = printed("./chat ./reranker --max-model-len 8192 --served-model-name a b --enforce-eager")

    found = [(each.name, each.task, each.context_tokens, each.vllm) for each in config.settings.models]
    eager = {"enforce_eager": True}
    assert found == [("a", "generate", 8192, eager), ("b", "rerank", None, eager)]
    assert [config.live.scaling_of(name).min_replicas for name in "ab"] == [0, 0]


def test_a_minimum_applies_to_every_model(printed):
    scaling = printed("a b --engine simulated --min-replicas 2").live.scaling

    assert {name: bounds.min_replicas for name, bounds in scaling.items()} == {"a": 2, "b": 2}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("a b a", "'a' is named 2 times"),
        ("a b --revision v1", "--revision: this is for one model"),
        ("a b --served-model-name one", "a name for each of the 2 models"),
        ("a --enforce-eager secret", "belong to no flag"),
        ("a ' --api-key' secret", "belong to no flag"),
    ],
)
def test_what_cannot_apply_to_several_is_refused(printed, line, message):
    with pytest.raises(ConfigError, match=message):
        printed(line)
