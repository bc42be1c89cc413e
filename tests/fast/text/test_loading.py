import json

import pytest

from serve_app.config.model import ModelSettings
from serve_app.core.errors import StartFailed
from serve_app.gateway.frontend.served_model import load_served_model
from serve_app.gateway.text.model import load_model_text
from tests.support.text import BOS_TEMPLATE, write_llama_style_model


def test_a_folder_gives_sizes_tokens_and_template(tmp_path):
    backend = write_llama_style_model(tmp_path)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [7, 2]}')
    text = load_model_text(ModelSettings(model=str(tmp_path)))

    assert (text.context_tokens, text.vocab_size) == (1024, backend.get_vocab_size())
    assert (text.tokenizer.bos_id, text.tokenizer.eos_ids) == (1, (2, 7))
    assert text.templates == {"default": BOS_TEMPLATE}


def test_a_template_file_wins_over_the_tokenizers_config(tmp_path):
    named = [{"name": "default", "template": "old"}, {"name": "tool_use", "template": "tools"}]
    write_llama_style_model(tmp_path, chat_template=named)
    (tmp_path / "chat_template.jinja").write_text("new")

    assert load_model_text(ModelSettings(model=str(tmp_path))).templates == {
        "default": "new",
        "tool_use": "tools",
    }


def test_tokens_listed_only_in_the_config_are_added(tmp_path):
    backend = write_llama_style_model(
        tmp_path, added_tokens_decoder={"288": {"content": "<|new|>", "special": True, "normalized": False}}
    )
    tokenizer = load_model_text(ModelSettings(model=str(tmp_path))).tokenizer

    assert tokenizer.encode_within("<|new|>", special=False, limit=9) == [backend.get_vocab_size()]
    assert backend.get_vocab_size() in tokenizer.special_ids


@pytest.mark.parametrize(
    ("config", "context"),
    [
        ({"n_positions": 77}, 77),
        ({"text_config": {"max_position_embeddings": 88}}, 88),
        ({"model_type": "xlm-roberta", "max_position_embeddings": 514}, 512),
        (
            {
                "max_position_embeddings": 131072,
                "original_max_position_embeddings": 4096,
                "rope_scaling": {"type": "longrope"},
            },
            4096,
        ),
    ],
)
def test_a_separate_tokenizer_leaves_the_context_to_the_model(tmp_path, config, context):
    write_llama_style_model(tmp_path / "tokenizer")
    (tmp_path / "config.json").write_text(json.dumps(config))

    assert (
        load_model_text(
            ModelSettings(model=str(tmp_path), tokenizer=str(tmp_path / "tokenizer"))
        ).context_tokens
        == context
    )


def test_an_unknown_context_must_be_set(tmp_path):
    write_llama_style_model(tmp_path)
    (tmp_path / "config.json").unlink()

    assert load_served_model(ModelSettings(model=str(tmp_path), context_tokens=99)).context_tokens == 99
    with pytest.raises(StartFailed, match="Set 'context_tokens'"):
        load_served_model(ModelSettings(model=str(tmp_path)))


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json"])
def test_a_broken_file_is_named(tmp_path, name):
    write_llama_style_model(tmp_path)
    (tmp_path / name).write_text("{")

    with pytest.raises(StartFailed, match=name):
        load_model_text(ModelSettings(model=str(tmp_path)))


def test_a_missing_folder_is_not_looked_for_on_the_hub(tmp_path):
    with pytest.raises(StartFailed, match="does not exist"):
        load_model_text(ModelSettings(model=str(tmp_path / "missing")))
