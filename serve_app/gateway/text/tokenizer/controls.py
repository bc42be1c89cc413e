"""Keeping the spelling of a control token, such as a role mark, as text when a client wrote it.

`ControlTokens.escape` puts a mark inside each such spelling before the chat template runs, so that the
tokenizer no longer finds the token there. `backend` then drops the marks after it has looked for control
tokens and before it tokenizes the rest, which gives the ids that the spelling has as ordinary text.
"""

import re
import secrets
from collections.abc import Collection, Iterable
from functools import cached_property
from itertools import groupby

import tokenizers
from tokenizers import models, normalizers, pre_tokenizers

from serve_app.gateway.text.threads import end_turn

# Digits pass unchanged through JSON, `repr` and a template's filters. With only one 9, a client's own
# digits beside the mark cannot shift it.
ESCAPE, _UNESCAPED = ("9" + "".join(secrets.choice("012345678") for _ in range(15)) for _ in range(2))

_LONG_CHARS = 8192  # about a millisecond of normalizing
_BRACKET = re.compile(r"[<>\[\]|｜◁▷⟨⟩【】]|##")
_NAMED = re.compile(r"[^\W\d_]|<\|")
# Gemma has a token for each of these, and learnt them from web pages.
_HTML_TAG = re.compile(
    r"</?(a|b|i|u|s|p|br|em|h[1-6]|t[rhd]|[uo]l|li|su[bp]|div|img|span|code|html|body|table|thead|tbody|tfoot"
    r"|strong|footer|iframe|caption|blockquote)>"
)


class ControlTokens:
    """The special tokens, and the other added tokens that look like tags. Safe to share between threads."""

    def __init__(self, backend: tokenizers.Tokenizer, framing_ids: Collection[int | None]) -> None:
        self._original = backend
        self._tokens = {
            token_id: token
            for token_id, token in backend.get_added_tokens_decoder().items()
            if token.content.strip() and (token.special or token_id in framing_ids or _is_tag(token.content))
        }
        spellings = {token.content for token in self._tokens.values()}
        # A single character has no inside, so a number stands for it.
        singles = sorted(each for each in spellings if len(each) == 1)
        self._stand_ins = {char: f"{ESCAPE}{ESCAPE[::-1]}{index:05}" for index, char in enumerate(singles)}
        self._spelling = re.compile(spelling_pattern(spellings))
        tags = [each for each in spellings if not each[0].isalnum()]
        # What a text may not end in, and the names that a template could put between angle brackets.
        self._beginnings = {tag[:size] for tag in tags for size in range(1, len(tag))}
        self._bare_names = {tag[1:-1] for tag in tags if tag[0] + tag[-1] == "<>"}
        self._longest = max(map(len, spellings), default=0)
        self._first_char = re.compile(spelling_pattern({each[0] for each in spellings}))
        self._folded: tokenizers.Tokenizer | None = None
        if backend.normalizer and "＜A" not in (normalize := backend.normalizer.normalize_str)("＜A"):
            # This tokenizer also finds a token in what only looks like it, such as its capitals.
            found = self._pieces() | {each.content for each in self._tokens.values() if each.normalized}
            folded = {normalize(each).strip() for each in found} - {""}
            self._folded = _finder(backend.normalizer, folded) if folded else None

    def escape(self, text: str) -> str:
        """Also escapes the start of a spelling at the end of `text`, which the next text might complete."""
        if self._folded and _finds(self._folded, text):
            text = _marked_at(text, [len(text.rstrip())])
        if not self._first_char.search(text):
            return text
        places = {found.end(found.lastindex or 0) - 1 for found in self._spelling.finditer(text)}
        end = len(text.rstrip())
        starts = self._first_char.finditer(text, max(end - self._longest, 0), end)
        if any(text[found.start() : end] in self._beginnings for found in starts):
            places.add(end)
        text = _marked_at(text, sorted(at for at in places if text[at : at + 1] not in self._stand_ins))
        for char, stand_in in self._stand_ins.items():
            text = text.replace(char, stand_in)
        return text

    def escape_name(self, name: str) -> str:
        """For a text that a template may write between angle brackets."""
        inside, closed, rest = name.partition(">")
        if inside in self._bare_names:
            return self.escape(inside) + ESCAPE + self.escape(closed + rest)
        return self.escape(name)

    def unescape(self, text: str) -> str:
        for char, stand_in in self._stand_ins.items():
            text = text.replace(stand_in, char)
        return text.replace(ESCAPE, "")

    def changes_tokens(self, escaped: str, plain: str) -> bool:
        """Whether two renderings of a chat may differ in their control tokens."""
        found = [
            [text[each.start() : each.end(each.lastindex or 0)] for each in self._spelling.finditer(text)]
            for text in (escaped, plain)
        ]
        return found[0] != found[1] or self._folded is not None

    @cached_property
    def backend(self) -> tokenizers.Tokenizer:
        """The tokenizer for text with marks. It shares the original's vocabulary, so it takes no memory."""
        original = self._original
        backend = tokenizers.Tokenizer(original.model)
        controls = {token.content for token in self._tokens.values()}
        late = self._found_after_a_prefix()
        steps = [normalizers.Replace(each, each + _UNESCAPED) for each in late]
        steps += [normalizers.Replace(number, char) for char, number in self._stand_ins.items()]
        steps += [normalizers.Replace(ESCAPE, ""), original.normalizer]
        backend.normalizer = normalizers.Sequence([step for step in steps if step is not None])
        cuts = [pre_tokenizers.Split(_UNESCAPED, "removed")] if late else []
        cuts += [original.pre_tokenizer] if original.pre_tokenizer is not None else []
        cuts += [pre_tokenizers.Split(tokenizers.Regex(spelling_pattern(self._pieces())), "isolated")]
        backend.pre_tokenizer = pre_tokenizers.Sequence(cuts)
        backend.post_processor = original.post_processor
        added = [token for _, token in sorted(original.get_added_tokens_decoder().items())]
        early = controls.difference(late)
        backend.add_tokens([_before_normalizing(each) if each.content in early else each for each in added])
        return backend

    def _found_after_a_prefix(self) -> list[str]:
        """The tokens that are looked for once the normalizer has put a space before the text, as in Llama 2.

        To find them any earlier would put that space after each of them too. So `backend` labels the
        spellings that have no mark, and since a token's own pattern is normalized alike, it finds only those.
        """
        normalizer = self._original.normalizer
        if not normalizer or normalizer.normalize_str("a") == "a":
            return []
        return sorted(token.content for token in self._tokens.values() if token.normalized)

    def _pieces(self) -> set[str]:
        """The spellings that the vocabulary itself would join up into their tokens, unless they are cut."""
        model = self._original.model
        return {
            token.content
            for token_id, token in self._tokens.items()
            if model.token_to_id(token.content) == token_id
            and [each.id for each in model.tokenize(token.content)] == [token_id]
        }


def _finder(normalizer: normalizers.Normalizer, spellings: Iterable[str]) -> tokenizers.Tokenizer:
    """Gives a token for each spelling in the normalized text. A normalizer alone would hold the GIL."""
    finder = tokenizers.Tokenizer(models.WordLevel({"?": 0}, "?"))
    finder.normalizer = normalizer
    pattern = tokenizers.Regex(spelling_pattern(spellings))
    finder.pre_tokenizer = pre_tokenizers.Split(pattern, "removed", invert=True)
    return finder


def _finds(finder: tokenizers.Tokenizer, text: str) -> bool:
    if len(text) < _LONG_CHARS:  # to get the GIL back would take longer than the work
        return bool(finder.encode(text))
    end_turn()
    return bool(finder.encode_batch_fast([text])[0])


def _is_tag(content: str) -> bool:
    return bool(_BRACKET.search(content) and _NAMED.search(content)) and not _HTML_TAG.fullmatch(content)


def _before_normalizing(token: tokenizers.AddedToken) -> tokenizers.AddedToken:
    flags = {flag: getattr(token, flag) for flag in ("single_word", "lstrip", "rstrip", "special")}
    return tokenizers.AddedToken(token.content, normalized=False, **flags)


def _marked_at(text: str, places: list[int]) -> str:
    return ESCAPE.join(text[start:end] for start, end in zip([0, *places], [*places, len(text)], strict=True))


def spelling_pattern(spellings: Iterable[str]) -> str:
    """Matches the first character of each spelling, so that spellings which overlap are all found.

    A group holds the rest. It is a tree of their prefixes, since a model may have thousands.
    """
    branches = [
        f"{re.escape(first)}(?=({_tree([each[1:] for each in alike])}))"
        for first, alike in groupby(sorted(spellings), lambda each: each[0])
    ]
    return "|".join(branches) or "(?!)"


def _tree(ordered: list[str]) -> str:
    if not ordered[0] or len(ordered) == 1:  # to break the shortest spelling is to break all that it starts
        return re.escape(ordered[0])
    branches = [
        re.escape(first) + _tree([each[1:] for each in alike])
        for first, alike in groupby(ordered, lambda each: each[0])
    ]
    return f"(?:{'|'.join(branches)})"
