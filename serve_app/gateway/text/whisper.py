"""Whisper's tokens: how it is asked, and how its reply is read."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from serve_app.config.model import ModelSettings
from serve_app.core.errors import InvalidRequest, StartFailed
from serve_app.core.events import Event
from serve_app.core.simulated import VOCAB_SIZE
from serve_app.gateway.text.model import ModelText
from serve_app.models.description import is_speech_model

LANGUAGES = dict(
    pair.replace("_", " ").split(":")
    for pair in """
    en:english af:afrikaans am:amharic ar:arabic as:assamese az:azerbaijani ba:bashkir be:belarusian
    bg:bulgarian bn:bengali bo:tibetan br:breton bs:bosnian ca:catalan cs:czech cy:welsh da:danish de:german
    el:greek es:spanish et:estonian eu:basque fa:persian fi:finnish fo:faroese fr:french gl:galician
    gu:gujarati ha:hausa haw:hawaiian he:hebrew hi:hindi hr:croatian ht:haitian_creole hu:hungarian
    hy:armenian id:indonesian is:icelandic it:italian ja:japanese jw:javanese ka:georgian kk:kazakh km:khmer
    kn:kannada ko:korean la:latin lb:luxembourgish ln:lingala lo:lao lt:lithuanian lv:latvian mg:malagasy
    mi:maori mk:macedonian ml:malayalam mn:mongolian mr:marathi ms:malay mt:maltese my:myanmar ne:nepali
    nl:dutch nn:nynorsk no:norwegian oc:occitan pa:punjabi pl:polish ps:pashto pt:portuguese ro:romanian
    ru:russian sa:sanskrit sd:sindhi si:sinhala sk:slovak sl:slovenian sn:shona so:somali sq:albanian
    sr:serbian su:sundanese sv:swedish sw:swahili ta:tamil te:telugu tg:tajik th:thai tk:turkmen tl:tagalog
    tr:turkish tt:tatar uk:ukrainian ur:urdu uz:uzbek vi:vietnamese yi:yiddish yo:yoruba yue:cantonese
    zh:chinese
    """.split()  # noqa: SIM905
)
"""Whisper's code for each, and the name that a reply gives."""
_CODES = {name: code for code, name in LANGUAGES.items()} | {"jv": "jw", "nb": "no", "fil": "tl"}
_CONTROLS = ("startoftranscript", *LANGUAGES, "translate", "transcribe", "startofprev", "nospeech")
_MULTILINGUAL_VOCAB_SIZE = 51865
_TICK_S, _TICKS = 0.02, 1500  # from one timestamp token to the next, and how many there are


class Span(NamedTuple):
    """The words between two timestamps. Times are within their piece."""

    start_s: float
    end_s: float | None  # None if the reply ended first
    token_ids: list[int]
    logprobs: list[float]


@dataclass(frozen=True, kw_only=True)
class Heard:
    """One generation for a piece."""

    spans: list[Span]
    finished: bool  # it did not run out of tokens
    leaves_more: bool  # it ended by opening another span, which is how Whisper says that speech goes on
    temperature: float
    avg_logprob: float
    no_speech_prob: float
    text_bytes: int
    compression_ratio: float


class Whisper:
    def __init__(self, settings: ModelSettings, text: ModelText) -> None:
        self._name, self._tokenizer = settings.name, text.tokenizer
        config, generation = (it.config, it.generation) if (it := text.description) else ({}, {})
        if settings.has_built_in_tokenizer:
            ids = {name: VOCAB_SIZE + at for at, name in enumerate((*_CONTROLS, "notimestamps"))}
        else:
            added = text.tokenizer.backend.get_added_tokens_decoder()
            ids = {token.content.strip("<|>"): token_id for token_id, token in added.items()}
        if "notimestamps" not in ids or (config and not is_speech_model(config)):
            raise StartFailed(f"'{settings.name}' is not a Whisper model, so it cannot transcribe.")
        self._ids, self.start_id, self._zero_id = ids, ids["startoftranscript"], ids["notimestamps"] + 1
        self._no_speech_id = ids.get("nospeech", ids.get("nocaptions"))
        has_room = config.get("vocab_size", math.inf) >= _MULTILINGUAL_VOCAB_SIZE
        self._multilingual = generation.get("is_multilingual", has_room)
        known = [code for code in LANGUAGES if code in ids] if self._multilingual else ["en"]
        self.language_ids = {code: ids[code] for code in known}
        # Turbo and the distilled models have lost translation with their layers, and would only transcribe.
        pruned = config.get("decoder_layers", 0) < config.get("encoder_layers", 0)
        self._translates = self._multilingual and (not pruned or generation.get("task") == "translate")
        unspoken = generation.get("suppress_tokens") or config.get("suppress_tokens") or ()
        self.logit_bias = dict.fromkeys([*unspoken, *range(self.start_id, self._zero_id)], -100.0)
        # Whisper's own decoder weighs all timestamps together against each word, and without that a segment
        # runs on for many sentences. A bias does much the same. vLLM has room for only half of them.
        self.logit_bias |= dict.fromkeys(range(self._zero_id, self._zero_id + _TICKS, 2), 2.0)

    def language_of(self, given: str, param: str) -> str:
        """The code, from a code, a name or a locale such as en-US."""
        name = given.strip().lower().replace("_", "-").partition("-")[0]
        if (code := _CODES.get(name, name)) not in self.language_ids:
            raise InvalidRequest(
                f"'{self._name}' does not know the language '{given[:32]}'. "
                f"Give one of: {', '.join(sorted(self.language_ids))}.",
                param,
            )
        return code

    def require_translation(self) -> None:
        if not self._translates:
            raise InvalidRequest(
                f"'{self._name}' was not trained to translate. Use a multilingual Whisper that is not a "
                "turbo or distilled one, such as openai/whisper-large-v3.",
                "model",
            )

    def hint_ids(self, hint: str, most: int) -> list[int]:
        """Text that Whisper takes to have been said just before. It may give more than `most` of its end."""
        text = self._tokenizer.controls.escape(f" {hint.strip()}")
        ids = self._tokenizer.encode_end(text, special=False, limit=most) if hint.strip() else []
        return list(filter(self._is_text, ids))

    def prompt_ids(self, hint_ids: Sequence[int], language: str, *, translates: bool) -> list[int]:
        ids, task = self._ids, "translate" if translates else "transcribe"
        before = [ids["startofprev"], *hint_ids] if hint_ids else []
        # Given the first timestamp, it writes the others by itself.
        return [*before, self.start_id, *[ids[language], ids[task]] * self._multilingual, self._zero_id]

    def read(self, prompt_ids: list[int], events: Sequence[Event], temperature: float) -> Heard:
        token_ids = [token_id for event in events for token_id in event.token_ids]
        logprobs = [each.logprob for event in events for each in event.logprobs or ()]
        spans, span, leaves_more = [], Span(0, None, [], []), False
        for token_id, logprob in zip(token_ids, logprobs, strict=True):
            if token_id >= self._zero_id:
                time_s = max((token_id - self._zero_id) * _TICK_S, span.start_s)
                if not (leaves_more := not span.token_ids):
                    spans.append(span._replace(end_s=time_s))
                span = Span(time_s, None, [], [])
            elif self._is_text(token_id):
                span.token_ids.append(token_id)
                span.logprobs.append(logprob)
        spans += [span] if span.token_ids else []
        text = b"".join(self._tokenizer.token_bytes[each] for span in spans for each in span.token_ids)
        # Where a language would come next, it says instead that it hears no speech.
        rows = events[0].prompt_logprobs
        likeliest = dict(rows[prompt_ids.index(self.start_id)].top) if rows else {}
        return Heard(
            spans=spans,
            finished=events[-1].finish == "stop",
            leaves_more=leaves_more,
            temperature=temperature,
            avg_logprob=sum(logprobs) / len(logprobs),
            no_speech_prob=math.exp(likeliest.get(self._no_speech_id or -1, -math.inf)),
            text_bytes=len(text),
            compression_ratio=len(text) / len(zlib.compress(text)),
        )

    def _is_text(self, token_id: int) -> bool:
        return token_id < self.start_id and token_id not in self._tokenizer.eos_ids
