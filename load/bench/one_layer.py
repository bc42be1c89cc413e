"""A model so small that real vLLM steps about as fast on a CPU as a large one does on a GPU."""

import json
import shutil
from itertools import islice, product
from pathlib import Path
from string import ascii_lowercase

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

_VOCAB_SIZE, _WIDTH, _HEADS = 2048, 128, 2
_LEAST_HEAD_WIDTH = 32  # that vLLM takes
_WINDOW = {"architectures": ["MistralForCausalLM"], "model_type": "mistral", "sliding_window": 128}
_END = "<|end|>"


def write_model(folder: Path) -> None:
    """A Llama with one layer and random weights. Each token that it picks greedily is a whole word."""
    others = [_END, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    words = ("Ġ" + "".join(letters) for letters in product(ascii_lowercase, repeat=3))
    tokens = [*others, *islice(words, _VOCAB_SIZE - len(others))]
    tokenizer = Tokenizer(models.BPE({token: id for id, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([_END])
    tokenizer.save(str(folder / "tokenizer.json"))
    options = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": _END}
    (folder / "tokenizer_config.json").write_text(json.dumps(options))
    _write_weights(folder, [at >= len(others) for at in range(_VOCAB_SIZE)], _WIDTH, _HEADS, 1024)


def write_chat_model(folder: Path, source: str, context_tokens: int, *, window: bool = True) -> None:
    """The same with a real model's tokenizer and template.

    It has one head. Without a sliding `window`, attention over a long context hides the server on a CPU.
    """
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download(source, name), folder / name)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    texts = tokenizer.decode_batch([[token_id] for token_id in range(tokenizer.get_vocab_size())])
    is_word, changes = [text.strip().isalpha() for text in texts], _WINDOW if window else {}
    _write_weights(folder, is_word, _LEAST_HEAD_WIDTH, 1, context_tokens, **changes)


def _write_weights(
    folder: Path, is_word: list[bool], width: int, heads: int, context_tokens: int, **changes: object
) -> None:
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "num_hidden_layers": 1,
        "hidden_size": width,
        "intermediate_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "vocab_size": len(is_word),
        "max_position_embeddings": context_tokens,
        "bos_token_id": 0,
        "eos_token_id": 0,
        "tie_word_embeddings": False,
        "dtype": "float32",
    }
    (folder / "config.json").write_text(json.dumps(config | changes))
    layer, chance = "model.layers.0", np.random.default_rng(0)
    heights = dict.fromkeys(("model.embed_tokens", "lm_head"), len(is_word))
    heights |= {f"{layer}.self_attn.{part}_proj": width for part in "qkvo"}
    heights |= {f"{layer}.mlp.{part}_proj": width for part in ("gate", "up", "down")}
    weights = {name: chance.normal(0, 0.02, (height, width)) for name, height in heights.items()}
    weights["lm_head"][~np.array(is_word)] = 0  # half a character would make no frame
    norms = ("model.norm", f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm")
    weights |= {name: np.ones(width) for name in norms}
    tensors = {f"{name}.weight": values.astype(np.float32) for name, values in weights.items()}
    save_file(tensors, str(folder / "model.safetensors"), {"format": "pt"})
