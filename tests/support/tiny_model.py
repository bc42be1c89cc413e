"""A model with random weights and a token for each byte. Triton's interpreter is too slow for a real one."""

from tests.support.real_models import vllm_model

END_ID, TURN_END_ID = 256, 257  # only the generation config lists the second
VOCAB_SIZE = 288


def save_tiny_model(folder):
    import torch
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    words = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    words.pre_tokenizer, words.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    words.add_special_tokens(["<end>", "<turn>", *(f"<unused{n}>" for n in range(VOCAB_SIZE - 258))])
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>").save_pretrained(folder)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
    torch.manual_seed(0)
    network = LlamaForCausalLM(
        LlamaConfig(
            vocab_size=VOCAB_SIZE,
            eos_token_id=[END_ID, TURN_END_ID],
            tie_word_embeddings=True,  # it then tends to repeat itself, so that penalties show
            initializer_range=0.1,
            **sizes,
        )
    )
    network.lm_head.weight.data[END_ID:] = 0  # it never wants to end, and of two end tokens takes the first
    network.save_pretrained(folder)
    return str(folder)


def tiny_settings(folder, vllm=None, **settings):
    return vllm_model(
        folder,
        {"kv_cache_memory_bytes": 2**23, **(vllm or {})},
        **{"context_tokens": 1024, "prefill_tokens": 128, **settings},
    )
