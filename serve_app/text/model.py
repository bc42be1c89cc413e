"""Loading all that the gateway knows of a model: tokenizer, chat template and sizes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers

from serve_app.config.model import ModelSettings
from serve_app.core.errors import StartFailed
from serve_app.models.description import ModelDescription, describe_model
from serve_app.models.files import read_json, read_text
from serve_app.models.hub import model_file, small_files, tokenizer_revision
from serve_app.text.family import Family, load_family
from serve_app.text.tokenizer.conversion import TOKEN_NAMES, convert_tokenizer
from serve_app.text.tokenizer.mistral import TEKKEN_FILE, TEKKEN_TOKENS, convert_tekken, tekken_templates
from serve_app.text.tokenizer.tokenizer import Tokenizer

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


@dataclass(frozen=True, kw_only=True)
class ModelText:
    tokenizer: Tokenizer
    vocab_size: int  # the ids that the model takes
    context_tokens: int
    templates: dict[str, str]  # "default", and for a few models "tool_use"
    named_tokens: dict[str, str]  # `bos_token` and its like, for the template
    tokenizer_class: str = "PreTrainedTokenizerFast"  # as its files name it
    response_template: dict[str, Any] | None = None  # how Transformers reads its replies
    description: ModelDescription | None = None  # None for the simulated engine


def load_model_text(model: ModelSettings) -> ModelText:
    """Blocks while it downloads."""
    description, revision = describe_model(model), tokenizer_revision(model)
    tokenizer = model.tokenizer or model.model
    tokenizer_folder = description.folder if tokenizer == model.model else small_files(model, tokenizer, None)
    options = read_json(tokenizer_folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in options:
        options |= read_json(tokenizer_folder / "special_tokens_map.json")

    named, tekken = _named_tokens(options), tokenizer_folder / TEKKEN_FILE
    templates = _templates(tokenizer_folder, options)
    if not (templates or model.chat_template) and tekken.is_file():
        templates = tekken_templates(tekken)
    if (tokenizer_folder / "tokenizer.json").is_file():
        backend = _read_backend(tokenizer_folder / "tokenizer.json", options)
    elif tekken.is_file():
        backend, named = convert_tekken(tekken), TEKKEN_TOKENS | named
    else:
        source = str(tokenizer_folder) if Path(tokenizer).expanduser().exists() else tokenizer
        backend, named = convert_tokenizer(source, revision, model.trust_remote_code)

    eos_ids, bos_ids = (
        description.token_ids(kind, backend.token_to_id(named.get(f"{kind}_token", "")))
        for kind in ("eos", "bos")
    )
    for name, ids in (("eos_token", eos_ids), ("bos_token", bos_ids)):
        if ids and name not in options and (token := backend.id_to_token(ids[0])):
            named.setdefault(name, token)
    loaded = Tokenizer(backend, eos_ids=eos_ids, bos_id=bos_ids[0] if bos_ids else None)
    return ModelText(
        tokenizer=loaded,
        vocab_size=description.config.get("vocab_size") or loaded.size,
        context_tokens=description.context_tokens,
        templates=templates,
        named_tokens=named,
        tokenizer_class=str(options.get("tokenizer_class") or ModelText.tokenizer_class),
        response_template=options.get("response_template"),
        description=description,
    )


def family_at_hand(model: ModelSettings) -> Family | None:
    """The model's formats, told with no download. None if its chat template is not on this machine."""
    if model.engine == "simulated":
        return load_family(model, {}, {})
    source = model.model_copy(
        update={"model": model.tokenizer or model.model, "revision": tokenizer_revision(model)}
    )
    try:
        path = model_file(source, "tokenizer_config.json", download=False)
    except StartFailed:
        path = None  # such as a folder that only the cluster's machines have
    if path is None:
        return load_family(model, {}, {}) if "{%" in (model.chat_template or "") else None
    options = read_json(path)
    named = dict.fromkeys(TOKEN_NAMES, "") | _named_tokens(options)
    return load_family(model, _templates(path.parent, options), named, options.get("response_template"))


def _named_tokens(options: dict[str, Any]) -> dict[str, str]:
    return {name: _content(options[name]) for name in TOKEN_NAMES if options.get(name)}


def _content(token: Any) -> str:
    return str(token["content"] if isinstance(token, dict) else token)


def _read_backend(path: Path, options: dict[str, Any]) -> tokenizers.Tokenizer:
    try:
        backend = tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises nothing narrower
        raise StartFailed(f"{path} is not a tokenizer that can be read: {error}") from error
    # Some models list their newest tokens only in tokenizer_config.json.
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    listed = options.get("added_tokens_decoder") or {}
    for token in (listed[token_id] for token_id in sorted(listed, key=int)):
        if token["content"] not in known:
            flags = {flag: token[flag] for flag in _TOKEN_FLAGS if flag in token}
            backend.add_tokens([tokenizers.AddedToken(token["content"], **flags)])
    return backend


def _templates(folder: Path, options: dict[str, Any]) -> dict[str, str]:
    listed = options.get("chat_template") or read_json(folder / "chat_template.json").get("chat_template")
    if isinstance(listed, list):
        templates = {entry["name"]: entry["template"] for entry in listed}
    else:
        templates = {"default": listed} if listed else {}
    files = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
    return templates | {name: text for name, file in files.items() if (text := read_text(folder / file))}
