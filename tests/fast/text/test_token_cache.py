"""A turn tokenizes only what is new in it, and gets the ids of the whole."""

import random

import pytest
import tokenizers
from tokenizers import AddedToken, normalizers, pre_tokenizers

from serve_app.gateway.frontend.token_cache import TokenCache
from serve_app.gateway.text.model import simulated_model_text
from serve_app.gateway.text.tokenizer.tokenizer import Tokenizer
from tests.support.api import open_api, script
from tests.support.conversations import FILLERS, check_text, random_text

# Some overlap each other, or hold one another.
SPELLINGS = ["<|a|>", "<|b|>", "[END]", "<|a|>x", "|><", "aXa", "\n\n", " <s>", "END", "§", "a a", " The"]
NORMALIZERS = [
    None,
    normalizers.Sequence([]),
    normalizers.NFC(),
    normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase(), normalizers.Strip()]),
    normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]),
]
WORDS = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}|\s+(?!\S)|\s+"
SPLITTERS = [
    None,
    pre_tokenizers.Metaspace(prepend_scheme="first"),
    pre_tokenizers.ByteLevel(),
    pre_tokenizers.ByteLevel(use_regex=False),
    *(
        pre_tokenizers.Sequence(
            [
                pre_tokenizers.Split(tokenizers.Regex(regex), behavior),
                pre_tokenizers.ByteLevel(False, use_regex=False),
            ]
        )
        for regex, behavior in [
            (WORDS, "isolated"),
            (WORDS, "merged_with_next"),
            (f" river +|{WORDS}", "isolated"),
        ]
    ),
]
TOKENIZER = simulated_model_text().tokenizer
END = TOKENIZER.token_text(TOKENIZER.eos_ids[0])


def random_tokenizer(draw):
    merges = [(" ", " "), ("▁", "▁"), ("▁", "a"), ("a", "a"), ("Ġ", "Ġ"), ("\n", "a"), ("a", "Ġ"), ("r", "Ġ")]
    tokens = sorted({"?", *"".join([*FILLERS, *SPELLINGS, "▁ĠĊ"]), *map("".join, merges)})
    vocabulary = {token: at for at, token in enumerate(tokens)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, unk_token="?", fuse_unk=True))
    backend.normalizer, backend.pre_tokenizer = draw.choice(NORMALIZERS), draw.choice(SPLITTERS)
    for content in draw.sample(SPELLINGS, draw.randint(1, 5)):
        flags = {
            flag: draw.random() < 0.3 for flag in ("single_word", "normalized", "special", "lstrip", "rstrip")
        }
        if content.isspace():  # the library itself fails on a token that is stripped to nothing
            flags |= {"normalized": False, "lstrip": False, "rstrip": False}
        backend.add_tokens([AddedToken(content, **flags)])
    return Tokenizer(backend, eos_ids=[], bos_id=None)


def test_any_tokenizer_gives_the_ids_of_the_whole():
    draw, cache = random.Random(24), TokenCache(lambda: 2**24, least_chars=1)
    chars = 0
    for _ in range(150):
        tokenizer, text = random_tokenizer(draw), ""
        for _ in range(8):
            added = random_text(draw, SPELLINGS, 20)
            text = text[: draw.randint(len(text) // 2, 2 * len(text))]
            text += tokenizer.controls.escape(added) if draw.random() < 0.1 else added
            check_text(cache, tokenizer, text)
            chars += len(text)
    assert cache.tokenized_chars < chars


def test_a_message_that_grows_is_tokenized_only_at_its_end():
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "Ġ": 1, "Ġa": 2}, [("Ġ", "a")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel()
    tokenizer, cache = Tokenizer(backend, eos_ids=[], bos_id=None), TokenCache(lambda: 2**20, least_chars=10)
    check_text(cache, tokenizer, "aa " * 100)
    before = cache.tokenized_chars
    check_text(cache, tokenizer, "aa " * 100 + "a")
    assert cache.tokenized_chars - before <= 12


def tokenized(cache, text, key_name, salt=None):
    before = cache.tokenized_chars
    cache.encode(text, TOKENIZER, 10**6, key_name, salt)
    return cache.tokenized_chars - before


def test_no_key_or_salt_sees_what_another_sent():
    cache, text = TokenCache(lambda: 2**20), "x" * 3000 + END
    assert tokenized(cache, text, "ann") > 3000
    assert tokenized(cache, text, "ann") == 0
    assert tokenized(cache, text, "bob") > 3000
    assert tokenized(cache, text, "ann", "salt") > 3000


def test_a_flood_keeps_to_the_limit_and_pushes_out_only_its_own():
    cache, text = TokenCache(lambda: 100_000), "x" * 3000 + END
    tokenized(cache, text, "ann")
    for number in range(20):
        tokenized(cache, f"{number}{text}" * (1 + number % 3), "bob")
        assert cache.held_bytes.total() <= 100_000
    assert tokenized(cache, text, "ann") == 0
    assert tokenized(cache, f"0{text}", "bob") > 3000


@pytest.mark.parametrize("text", ["x" * 9000, ("x" * 2100 + END) * 50], ids=["one piece", "a repeated piece"])
def test_a_text_far_beyond_the_limit_is_not_kept(text):
    cache = TokenCache(lambda: 2**20)
    assert cache.encode(text, TOKENIZER, 1000, "ann", None) == (None, ())
    assert not cache.held_bytes


@pytest.mark.parametrize(
    ("path", "field"), [("chat/completions", "messages"), ("responses", "input"), ("messages", "messages")]
)
async def test_a_follow_up_tokenizes_only_its_end(path, field):
    first = [{"role": "user", "content": "x" * 9000}]
    second = [*first, {"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Why?"}]
    async with open_api({"context_tokens": 16384}) as api:
        requests, cache = script(api, "Yes."), api.service.token_cache
        limit = {"max_tokens": 9} if path == "messages" else {}
        for messages in (first, second):
            before = cache.tokenized_chars
            response = await api.post(f"/v1/{path}", json={"model": "sim", field: messages, **limit})
            assert response.status_code == 200, response.text

    assert 0 < cache.tokenized_chars - before < 200
    text = "".join(f"{each['role']}:\n{each['content']}{END}" for each in second) + "assistant:\n"
    assert requests[1].prompt_ids == TOKENIZER.backend.encode(text).ids
    assert requests[1].block_hashes
