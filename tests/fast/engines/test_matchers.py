from llguidance import LLMatcher

from serve_app.engines.matchers import Matchers
from serve_app.engines.simulated.writer import _grammar_tokenizer


def test_each_request_starts_at_the_beginning_of_a_grammar_that_is_compiled_once(monkeypatch):
    tokenizer, grammar = _grammar_tokenizer(), LLMatcher.grammar_from_regex("ab")
    matchers = Matchers(tokenizer)
    assert matchers.fresh("no grammar").is_error()
    first = matchers.fresh(grammar)
    monkeypatch.delattr("serve_app.engines.matchers.LLMatcher")
    for matcher in (first, matchers.fresh(grammar), matchers.fresh(grammar)):
        assert matcher.consume_tokens(tokenizer.tokenize_str("ab")) and matcher.is_accepting()
