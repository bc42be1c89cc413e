"""The dimensions of the models that the shipped configs name, so that sizing them needs no hub.

They were written down from memory of the published `config.json` files, not downloaded.
"""

import json


def decoder(family, layers, hidden, heads, kv_heads, width, vocab, context, **more):
    return {
        "model_type": family,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": width,
        "vocab_size": vocab,
        "max_position_embeddings": context,
        **more,
    }


def qwen3(layers, hidden, heads, width, context=40960, **more):
    return decoder("qwen3", layers, hidden, heads, 8, width, 151936, context, head_dim=128, **more)


PHI3 = decoder("phi3", 32, 3072, 32, 32, 8192, 32064, 4096, sliding_window=2047)
LLAMA2_7B = decoder("llama", 32, 4096, 32, 32, 11008, 32000, 4096)
QWEN3_8B = qwen3(36, 4096, 32, 12288)
QWEN3_32B = qwen3(64, 5120, 64, 25600)
AWQ = {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128}}

BY_ID = {
    "microsoft/Phi-3-mini-4k-instruct": PHI3,
    "meta-llama/Llama-2-7b-chat-hf": LLAMA2_7B,
    "Qwen/Qwen2.5-7B-Instruct-AWQ": decoder("qwen2", 28, 3584, 28, 4, 18944, 152064, 32768, **AWQ),
    "Qwen/Qwen3-4B-Instruct-2507": qwen3(36, 2560, 32, 9728, 262144, tie_word_embeddings=True),
    "Qwen/Qwen3-8B": QWEN3_8B,
    "Qwen/Qwen3-14B": qwen3(40, 5120, 40, 17408),
    "Qwen/Qwen3-32B": QWEN3_32B,
    "Qwen/Qwen3-30B-A3B-Instruct-2507-FP8": {
        **decoder("qwen3_moe", 48, 2048, 32, 4, 6144, 151936, 262144, head_dim=128),
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "quantization_config": {"quant_method": "fp8"},
    },
    "sentence-transformers/all-MiniLM-L6-v2": decoder("bert", 6, 384, 12, 12, 1536, 30522, 512),
}


def model_folder(parent, config, encoding="utf-8"):
    folder = parent / "model"
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config), encoding=encoding)
    return str(folder)
