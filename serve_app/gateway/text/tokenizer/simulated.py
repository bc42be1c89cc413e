"""The built-in tokenizer of the simulated engine: a token for each byte, and one for each of its words."""

import tokenizers

from serve_app.core import simulated
from serve_app.gateway.text.model import ModelText
from serve_app.gateway.text.tokenizer.tokenizer import BYTE_ALPHABET, Tokenizer

_TEMPLATE = (
    "{% for message in messages %}{{ message.role + ':\\n' + message.content + eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'assistant:\\n' }}{% endif %}"
)


def simulated_model_text() -> ModelText:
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
        templates={"default": _TEMPLATE},
        named_tokens={"eos_token": simulated.EOS_TEXT},
    )
