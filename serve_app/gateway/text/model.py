"""Loading all that the gateway knows of a model: tokenizer, chat template and sizes."""

import logging
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import tokenizers

from serve_app.config.model import ModelSettings
from serve_app.core import simulated
from serve_app.core.errors import StartFailed
from serve_app.gateway.text.family import Family, load_family
from serve_app.gateway.text.tokenizer.tokenizer import BYTE_ALPHABET, Tokenizer
from serve_app.models.description import ModelDescription
from serve_app.models.files import read_json, read_text
from serve_app.models.hub import model_file, tokenizer_revision
from serve_app.models.tokenizer import TEKKEN_FILE, TOKEN_NAMES, named_tokens, read_tokenizer

_SIMULATED_TEMPLATE = (
    "{% for message in messages %}{{ message.role + ':\\n' + message.content + eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'assistant:\\n' }}{% endif %}"
)

_in_use: WeakValueDictionary[tuple[int | None, ...], Tokenizer] = WeakValueDictionary()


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
    if model.has_built_in_tokenizer:
        return simulated_model_text()
    files = read_tokenizer(model)
    options, tekken = files.options, files.folder / TEKKEN_FILE
    templates = _templates(files.folder, options)
    if not (templates or model.chat_template) and tekken.is_file():
        templates = _tekken_templates(tekken)
    if (tokenizer := _in_use.get(key := (id(files.backend), files.bos_id, *files.eos_ids))) is None:
        tokenizer = _in_use[key] = Tokenizer(files.backend, eos_ids=files.eos_ids, bos_id=files.bos_id)
    return ModelText(
        tokenizer=tokenizer,
        vocab_size=files.vocab_size,
        context_tokens=files.description.context_tokens,
        templates=templates,
        named_tokens=files.named_tokens,
        tokenizer_class=str(options.get("tokenizer_class") or ModelText.tokenizer_class),
        response_template=options.get("response_template"),
        description=files.description if model.spec.loads_weights else None,
    )


@cache
def simulated_model_text() -> ModelText:
    """With the built-in tokenizer: a token for each byte, and one for each of the engine's words."""
    vocabulary = {
        "".join(BYTE_ALPHABET[byte] for byte in raw): token_id
        for token_id, raw in enumerate(simulated.TOKEN_BYTES)
    }
    # With no merges, a word is one token if the vocabulary has it, and otherwise its bytes.
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], ignore_merges=True))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens([simulated.EOS_TEXT])
    return ModelText(
        tokenizer=Tokenizer(backend, eos_ids=[simulated.EOS_ID], bos_id=None),
        vocab_size=simulated.VOCAB_SIZE,
        context_tokens=simulated.CONTEXT_TOKENS,
        templates={"default": _SIMULATED_TEMPLATE},
        named_tokens={"eos_token": simulated.EOS_TEXT},
    )


def family_at_hand(model: ModelSettings) -> Family | None:
    """The model's formats, told with no download. None if its chat template is not on this machine."""
    if model.has_built_in_tokenizer:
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
    named = dict.fromkeys(TOKEN_NAMES, "") | named_tokens(options)
    return load_family(model, _templates(path.parent, options), named, options.get("response_template"))


def _templates(folder: Path, options: dict[str, Any]) -> dict[str, str]:
    listed = options.get("chat_template") or read_json(folder / "chat_template.json").get("chat_template")
    if isinstance(listed, list):
        templates = {entry["name"]: entry["template"] for entry in listed}
    else:
        templates = {"default": listed} if listed else {}
    files = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
    return templates | {name: text for name, file in files.items() if (text := read_text(folder / file))}


def _tekken_templates(path: Path) -> dict[str, str]:
    """Empty if none can be made, since the model still serves plain prompts."""
    try:
        from mistral_common.integrations.chat_templates import chat_templates

        return {"default": chat_templates.convert_tokenizer_to_chat_template(path)}
    except Exception as error:  # the library raises nothing narrower
        logging.getLogger(__name__).warning(
            "%s gives no chat template (%s). Run `pip install mistral-common`, or set 'chat_template'.",
            path,
            error,
        )
        return {}
