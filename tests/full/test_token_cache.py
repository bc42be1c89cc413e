"""The token cache gives the ids of the whole text, with real tokenizers.

test_control_tokens.py checks the same for each real template, whose model it has loaded anyway.
"""

import random
import shutil
from importlib.resources import files

import pytest
import tokenizers
from huggingface_hub import hf_hub_download

from serve_app.gateway.frontend.token_cache import TokenCache
from serve_app.gateway.text.tokenizer.tokenizer import Tokenizer
from tests.full.test_control_tokens import GRANITE, TEMPLATES, load
from tests.support.conversations import check_conversations, check_text, random_text
from tests.support.real_models import GPT2, SMOL


@pytest.mark.parametrize("name", [SMOL, GRANITE, GPT2, "tekken"])
def test_real_chat_models_tokenize_less_for_the_same_ids(tmp_path, name):
    template = "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}" if name == GPT2 else None
    if name == "tekken":
        shutil.copyfile(
            str(files("mistral_common") / "data" / "tekken_240911.json"), tmp_path / "tekken.json"
        )
        (tmp_path / "params.json").write_text('{"vocab_size": 131072}')
        name, template = tmp_path, next(each for each in TEMPLATES if each.stem == "mistral_v3").read_text()
    model = load(name, chat_template=template)
    added = model.text.tokenizer.backend.get_added_tokens_decoder().values()
    assert check_conversations(model, [token.content for token in added][:40], 4, turns=16) < 0.6
    assert len(list(model.text.tokenizer.cutter("").pieces("cut between words", 1))) == 3


@pytest.mark.parametrize(
    "name", ["FacebookAI/xlm-roberta-base", "google-t5/t5-small", "sentence-transformers/all-MiniLM-L6-v2"]
)
def test_real_tokenizers_that_normalize_and_strip(name):
    backend = tokenizers.Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    backend.no_truncation()
    backend.no_padding()
    spellings = [token.content for token in backend.get_added_tokens_decoder().values()]
    tokenizer, draw = Tokenizer(backend, eos_ids=[], bos_id=None), random.Random(24)
    cache = TokenCache(lambda: 2**24, least_chars=1)
    for _ in range(200):
        check_text(cache, tokenizer, random_text(draw, spellings, 30))
