import random

import pytest

from serve_app.config.model import ModelSettings
from serve_app.gateway.text.model import load_model_text, simulated_model_text
from serve_app.gateway.text.tokenizer.detokenizer import Detokenizer
from serve_app.gateway.text.tokenizer.stops import StopMatcher
from tests.support.text import write_llama_style_model


@pytest.fixture(params=["byte-level", "sentencepiece"])
def tokenizer(request, tmp_path):
    if request.param == "byte-level":
        return simulated_model_text().tokenizer
    write_llama_style_model(tmp_path)
    return load_model_text(ModelSettings(model=str(tmp_path))).tokenizer


def stream(tokenizer, ids, **options):
    detokenizer = Detokenizer(tokenizer, opens_text=True, **options)
    return [*map(detokenizer.push, ids), detokenizer.flush()]


@pytest.mark.parametrize("text", ["鱻🦩𠮷 hi river", "a\ufffdb", "  two\n\tlines ", "<0x41> \x00"])
def test_pieces_join_to_the_text_and_hold_whole_characters(tokenizer, text):
    assert "".join(stream(tokenizer, tokenizer.encode_within(text, special=True, limit=99))) == text


def test_a_text_cut_inside_a_character_ends_with_a_replacement(tokenizer):
    ids = tokenizer.encode_within("a🦩", special=False, limit=99)

    assert "".join(stream(tokenizer, ids[:-1])) == "a\ufffd"


def test_special_tokens_show_only_when_asked_for(tokenizer):
    eos = tokenizer.eos_ids[0]

    assert "".join(stream(tokenizer, [eos])) == ""
    assert "".join(stream(tokenizer, [eos], skip_special_tokens=False)) == tokenizer.backend.id_to_token(eos)


def test_an_id_that_has_a_row_in_the_model_but_no_token_is_empty(tokenizer):
    assert "".join(stream(tokenizer, [tokenizer.size + 5])) == ""


def test_any_ids_decode_as_the_library_decodes_them():
    tokenizer, rng = simulated_model_text().tokenizer, random.Random(0)
    for _ in range(200):
        ids = rng.choices(range(tokenizer.size), k=12)
        assert "".join(stream(tokenizer, ids, skip_special_tokens=False)) == tokenizer.decode(ids)


def test_windows_of_a_long_text_have_the_ids_of_the_whole(tokenizer):
    text = "hi there, the river 鱻 " * 400
    whole = tokenizer.backend.encode(text).ids

    assert tokenizer.encode_within(text, special=True, limit=50) is None
    assert tokenizer.encode_within(text, special=True, limit=len(whole)) == whole
    assert tokenizer.encode_start(text, 50) == whole[:50]
    assert tokenizer.encode_end(text, special=True, limit=50)[-50:] == whole[-50:]


@pytest.mark.parametrize("include", [False, True])
def test_the_stop_that_ends_first_wins_however_the_text_is_cut(include):
    rng = random.Random(1)
    for _ in range(1000):
        text = "".join(rng.choices("abc", k=20))
        stops = ["".join(rng.choices("abc", k=rng.randint(2, 6))) for _ in range(rng.randint(1, 4))]
        spans = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
        matcher, sent, rest = StopMatcher(stops, include=include), "", text
        while rest and not matcher.matched:
            cut = rng.randint(0, 5)
            sent, rest = sent + matcher.push(rest[:cut]), rest[cut:]

        assert bool(matcher.matched) == bool(spans)
        assert sent + matcher.flush() == (text[: min(spans)[0 if include else 1]] if spans else text)


def test_only_what_may_become_a_stop_is_held_back():
    matcher = StopMatcher([" 6, 7"])

    assert [matcher.push(piece) for piece in (" 5,", " 6", ",", " 8")] == [" 5,", "", "", " 6, 8"]
