"""Whether an adapter is plain LoRA, and made for its model, as far as that shows without the weights."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from serve_app.config.model import ModelSettings
from serve_app.core.errors import AdapterRefused
from serve_app.models.adapter_files import CONFIG, AdapterFiles
from serve_app.models.description import Config

# Each of these changes what PEFT computes, in a way that the engines do not follow.
_VARIANTS = ["use_dora", "lora_bias", "modules_to_save", "trainable_token_indices", "layer_replication"]
_VARIANTS += ["alora_invocation_tokens", "use_qalora", "use_bdlora", "arrow_config"]
# The other kinds of `init_lora_weights` also rewrite the base model.
_PLAIN_INITS = ("gaussian", "eva", "orthogonal", "mica", "lora_ga")
_TENSOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_(?:([AB])\.weight|embedding_([AB]))")
_PACKAGING = re.compile(
    r"^meta-|[-_.](hf|unsloth|bnb|[48]bit|awq|gptq|int[48]|fp8|bf16|fp16|dynamic|quantized|w\da\d+)(?=[-_.]|$)"
)
_READ_HIDDEN, _WRITE_HIDDEN = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"), ("o_proj", "down_proj")
OUTSIDE_TEXT = re.compile(r"vision|visual|audio|connector|projector")
"""Found in the name of a module that is no part of the language model."""


class Update(NamedTuple):
    """What an adapter adds to one module."""

    a: str  # the tensors' names
    b: str
    rank: int
    inputs: int
    outputs: int
    frozen: str | None  # the name of a copy of the module's own weight, which the engine must compare


def updates_of(files: AdapterFiles) -> dict[str, Update]:
    """By the module's name in the base model. Raises `AdapterRefused`."""
    halves: dict[str, dict[str, str]] = {}
    frozen: dict[str, str] = {}
    embeddings = {name for name in files.shapes if name.endswith(".lora_embedding_A")}
    for name in files.shapes:
        if found := _TENSOR.fullmatch(name):
            halves.setdefault(found[1], {})[found[2] or found[3]] = name
        elif name.replace(".base_layer.weight", ".lora_embedding_A") in embeddings or (
            name.endswith("lm_head.base_layer.weight")
            and name.replace("base_layer", "lora_A") in files.shapes
        ):
            frozen[name.removeprefix("base_model.model.").removesuffix(".base_layer.weight")] = name
        else:
            raise AdapterRefused(
                f"it holds '{name[:200]}', which is no LoRA weight. Merge it into the model."
            )
    updates = {}
    for module, names in halves.items():
        a, b = (files.shapes.get(names.get(half, ""), ()) for half in "AB")
        if len(a) != 2 or len(b) != 2 or a[0] != b[1]:
            raise AdapterRefused(f"its weights for '{module[:200]}' are not a pair of LoRA matrices.")
        updates[module] = Update(names["A"], names["B"], a[0], a[1], b[0], frozen.get(module))
    if not updates:
        raise AdapterRefused("it holds no LoRA weights.")
    return updates


def check_kind(files: AdapterFiles, model: ModelSettings) -> int:
    """Return its highest rank, or raise `AdapterRefused`."""
    config = files.config
    if (kind := config.get("peft_type", "LORA")) != "LORA":
        raise AdapterRefused(f"it is of the type {str(kind)[:50]}, and only LORA is served.")
    used = [name for name in _VARIANTS if config.get(name)]
    used += ["bias"] * (config.get("bias", "none") != "none")
    init = config.get("init_lora_weights")
    used += ["init_lora_weights"] * (isinstance(init, str) and init.lower() not in _PLAIN_INITS)
    if used:
        raise AdapterRefused(
            f"it is not plain LoRA ({', '.join(used)} in {CONFIG}). Merge it into the model, and serve that."
        )
    patterns = [config.get(name) or {} for name in ("rank_pattern", "alpha_pattern")]
    if not all(isinstance(each, dict) for each in patterns):
        raise AdapterRefused(f"rank_pattern and alpha_pattern in {CONFIG} must be objects.")
    ranks: list[Any] = [config.get("r"), *patterns[0].values()]
    alphas = [config.get("lora_alpha"), *patterns[1].values()]
    if not all(type(r) is int and r > 0 for r in ranks) or not all(type(a) in (int, float) for a in alphas):
        raise AdapterRefused(f"{CONFIG} needs a whole number above 0 for 'r', and a number for 'lora_alpha'.")
    # The weights of fused experts hold one update for each expert.
    held = {update.rank for module, update in updates_of(files).items() if "experts" not in module}
    if (rank := max(*ranks, *held, 1)) > model.max_lora_rank:
        raise AdapterRefused(
            f"its rank is {rank}, and '{model.name}' takes at most {model.max_lora_rank}. "
            "Raise max_lora_rank."
        )
    if strange := held.difference(ranks):
        raise AdapterRefused(f"it has weights of rank {min(strange)}, and {CONFIG} gives another.")
    return int(rank)


def check_base(files: AdapterFiles, model: ModelSettings, config: Config) -> None:
    """`config` is the text model's. A model of the same shape can only be told by its name."""
    trained_on = str(files.config.get("base_model_name_or_path") or "")
    if _names_another_model(trained_on, model, config):
        raise AdapterRefused(
            f"it was trained on '{trained_on[:200]}', and '{model.name}' is '{model.model}'. "
            "If those are the same weights, set 'check_base_model: false' for the adapter."
        )
    if difference := _difference(files, config):
        raise AdapterRefused(f"it was made for another base model than '{model.name}': {difference}.")


def _names_another_model(trained_on: str, model: ModelSettings, config: Config) -> bool:
    # A simulated model stands for a real one only if it has a hub id. A trainer's own folder tells nothing.
    if not model.spec.loads_weights and "/" not in model.model:
        return False
    if not trained_on or (trained_on.startswith(("/", ".", "~")) and not _holds_a_model(trained_on)):
        return False
    ours = [model.model, *model.names, str(config.get("_name_or_path") or "")]
    return _plain_name(trained_on) not in map(_plain_name, ours)


def _holds_a_model(folder: str) -> bool:
    try:
        return "models--" in folder or (Path(folder).expanduser() / "config.json").is_file()
    except (OSError, RuntimeError, ValueError):
        return False


def _plain_name(source: str) -> str:
    """The same for a model's mirrors, quantised copies, folders and snapshots in the hub's cache."""
    cached = re.search(r"models--[^/]+?--([^/]+)", source)
    name = cached[1] if cached else re.split(r"/|--", source.rstrip("/"))[-1]
    return re.sub(r"[\W_]", "", _PACKAGING.sub("", name.lower()))


def _difference(files: AdapterFiles, config: Config) -> str | None:
    width, layers, words = map(config.get, ("hidden_size", "num_hidden_layers", "vocab_size"))
    for module, update in updates_of(files).items():
        if OUTSIDE_TEXT.search(module):
            continue
        kind, layer = module.rpartition(".")[2], re.search(r"\blayers\.(\d{1,9})\.", module)
        found = update.inputs if kind in _READ_HIDDEN else update.outputs if kind in _WRITE_HIDDEN else None
        if width and found not in (None, width) and "expert" not in module:
            return f"its layers are {found} wide, not {width}"
        if layers and layer and int(layer[1]) >= layers:
            return f"it has more than the model's {layers} layers"
        found = {"embed_tokens": update.inputs, "lm_head": update.outputs}.get(kind)
        if words and found not in (None, words):
            return f"its vocabulary has {found} tokens, not {words}"
    return None
