"""Reading a model's tokenizer. Only one with no tokenizer.json imports transformers, which is slow."""

import hashlib
import shutil
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from weakref import WeakValueDictionary

import tokenizers

from serve_app.config.model import ModelSettings
from serve_app.core.errors import StartFailed
from serve_app.core.simulated import CONTEXT_TOKENS
from serve_app.models.description import ModelDescription, describe_model
from serve_app.models.files import is_bucket, local_folder, read_json
from serve_app.models.hub import small_files, tokenizer_revision

TOKEN_NAMES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
TEKKEN_FILE = "tekken.json"  # Mistral's, which stands for a tokenizer.json and a chat template together
_TEKKEN_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_SAMPLE = "The river's 42 gates,\nand 鱻  too."

# By content. Fine-tunes have their base model's tokenizer, which can take 100 MB.
_in_use: WeakValueDictionary[tuple[bytes, str], tokenizers.Tokenizer] = WeakValueDictionary()


@dataclass(frozen=True, kw_only=True)
class TokenizerFiles:
    backend: tokenizers.Tokenizer  # other models may have it too, so it must not be changed
    folder: Path
    options: dict[str, Any]  # from tokenizer_config.json
    named_tokens: dict[str, str]  # by the names in `TOKEN_NAMES`
    eos_ids: list[int]  # the tokenizer's own comes first
    bos_id: int | None
    vocab_size: int  # the ids that the model takes
    description: ModelDescription


def read_tokenizer(model: ModelSettings) -> TokenizerFiles:
    """Blocks while it downloads. Raises `StartFailed`."""
    source, revision = model.tokenizer or model.model, tokenizer_revision(model)
    if not model.spec.loads_weights:  # it has no files of its own, so the tokenizer's say how a reply ends
        context_tokens = model.context_tokens or CONTEXT_TOKENS
        model = model.model_copy(
            update={"model": source, "revision": revision, "context_tokens": context_tokens}
        )
    description = describe_model(model)
    is_own = (source, revision) == (model.model, model.revision)
    folder = description.folder if is_own else small_files(model, source, revision)
    options = read_json(folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in options:
        options |= read_json(folder / "special_tokens_map.json")

    named = named_tokens(options)
    if (folder / "tokenizer.json").is_file():
        backend = _read_backend(folder / "tokenizer.json", options)
    elif (folder / TEKKEN_FILE).is_file():
        backend, named = _convert_tekken(folder / TEKKEN_FILE), _TEKKEN_TOKENS | named
    else:
        source = str(folder) if is_bucket(source) or local_folder(source) else source
        backend, named = _convert(source, revision, model.trust_remote_code)
    if backend.truncation or backend.padding:  # never so for one that is in use
        backend.no_truncation()
        backend.no_padding()

    eos_ids, bos_ids = (
        description.token_ids(kind, backend.token_to_id(named.get(f"{kind}_token", "")))
        for kind in ("eos", "bos")
    )
    for name, ids in (("eos_token", eos_ids), ("bos_token", bos_ids)):
        if ids and name not in options and (token := backend.id_to_token(ids[0])):
            named.setdefault(name, token)
    return TokenizerFiles(
        backend=backend,
        folder=folder,
        options=options,
        named_tokens=named,
        eos_ids=eos_ids,
        bos_id=bos_ids[0] if bos_ids else None,
        vocab_size=description.config.get("vocab_size") or max(backend.get_vocab().values()) + 1,
        description=description,
    )


def named_tokens(options: dict[str, Any]) -> dict[str, str]:
    return {name: _content(options[name]) for name in TOKEN_NAMES if options.get(name)}


def _content(token: Any) -> str:
    return str(token["content"] if isinstance(token, dict) else token)


def _read_backend(path: Path, options: dict[str, Any]) -> tokenizers.Tokenizer:
    listed = options.get("added_tokens_decoder") or {}
    try:
        key = hashlib.sha256(path.read_bytes()).digest(), repr(listed)
        if (backend := _in_use.get(key)) is not None:
            return backend
        backend = tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises nothing narrower
        raise StartFailed(f"{path} is not a tokenizer that can be read: {error}") from error
    # Some models list their newest tokens only in tokenizer_config.json.
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    for token in (listed[token_id] for token_id in sorted(listed, key=int)):
        if token["content"] not in known:
            flags = {flag: token[flag] for flag in _TOKEN_FLAGS if flag in token}
            backend.add_tokens([tokenizers.AddedToken(token["content"], **flags)])
    return _in_use.setdefault(key, backend)


def _convert_tekken(path: Path) -> tokenizers.Tokenizer:
    """The conversion that the engines make too, so both sides have the same ids."""
    try:
        from transformers.integrations.mistral.tokenizer import MistralConverter

        backend: tokenizers.Tokenizer = MistralConverter(str(path), add_prefix_space=False).converted()
    except ImportError as error:
        raise StartFailed(f"Reading {path} needs `pip install transformers`.") from error
    except Exception as error:  # the converter raises nothing narrower
        raise StartFailed(f"{path} is not a tokenizer that can be read: {error}") from error
    return backend


def _convert(
    source: str, revision: str | None, trust_remote_code: bool
) -> tuple[tokenizers.Tokenizer, dict[str, str]]:
    """The tokenizer, and its tokens by the names in `TOKEN_NAMES`."""
    remedy = "Set 'tokenizer' to a model or folder that has a tokenizer.json for the same vocabulary."
    try:
        from transformers import AutoTokenizer
    except ImportError as error:
        raise StartFailed(
            f"'{source}' has no tokenizer.json, and converting its tokenizer needs "
            f"`pip install transformers sentencepiece protobuf`. Or: {remedy}"
        ) from error
    try:
        loaded = AutoTokenizer.from_pretrained(source, revision=revision, trust_remote_code=trust_remote_code)
        backend = getattr(loaded, "backend_tokenizer", None) or _convert_sentencepiece(loaded)
    except Exception as error:  # a model's own code may raise anything
        if "trust_remote_code" in str(error):
            raise StartFailed(
                f"The tokenizer of '{source}' is code that ships with it. Read that code, then set "
                "'trust_remote_code: true'."
            ) from error
        cause = str(error).strip().partition("\n")[0]
        raise StartFailed(f"'{source}' has no tokenizer that can be used ({cause}). {remedy}") from error
    if backend.get_vocab_size() <= len(backend.get_added_tokens_decoder()):
        # With no vocabulary file, transformers makes an empty tokenizer and no error.
        raise StartFailed(f"'{source}' has no tokenizer files. {remedy}")
    return backend, {name: str(token) for name in TOKEN_NAMES if (token := getattr(loaded, name, None))}


def _convert_sentencepiece(slow: Any) -> tokenizers.Tokenizer:
    """Read a Python tokenizer's SentencePiece model as Llama's, and check that the two agree."""
    from transformers import LlamaTokenizer

    if not getattr(slow, "vocab_file", None) or not hasattr(slow, "sp_model"):
        raise ValueError(f"{type(slow).__name__} runs only in Python")
    with TemporaryDirectory() as folder:
        shutil.copyfile(slow.vocab_file, Path(folder, "tokenizer.model"))
        for add_prefix_space in (True, False):
            backend: tokenizers.Tokenizer = LlamaTokenizer.from_pretrained(
                folder,
                add_prefix_space=add_prefix_space,
                add_bos_token=slow.encode("") == [slow.bos_token_id],
            ).backend_tokenizer
            added = sorted(slow.added_tokens_decoder.items())
            backend.add_tokens([token for _, token in added])
            same_ids = all(backend.token_to_id(token.content) == token_id for token_id, token in added)
            if same_ids and backend.encode(_SAMPLE).ids == slow.encode(_SAMPLE):
                return backend
    raise ValueError(f"{type(slow).__name__} does not convert exactly")
