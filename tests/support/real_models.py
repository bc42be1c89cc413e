"""The test models, and plain Transformers as the reference that the engines must equal."""

import os
from contextlib import asynccontextmanager
from functools import cache

from serve_app.config.model import ModelSettings
from serve_app.core.gpus import Footprint, Grant
from serve_app.core.request import EmbedRequest
from serve_app.engines import create_engine
from tests.support.engine_contract import Subject

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
ON_GPU = os.environ.get("FOREBAY_TEST_GPU") == "1"
SENTENCES = ["Hi", "The forebay holds water ahead of the turbines.", "鱻 naïve café 🦩", "word " * 200]


def vllm_model(model=SMOL, vllm=None, **settings):
    """Settings for vLLM on a GPU when FOREBAY_TEST_GPU=1, else on the CPU.

    In float32, so that greedy text can be compared with the reference's.
    """
    device = {"gpu_memory_utilization": 0.3} if ON_GPU else {"kv_cache_memory_bytes": 2**29}
    return {
        "model": model,
        "engine": "vllm",
        "gpus_per_replica": int(ON_GPU),
        "slots": 16,
        "vllm": {"dtype": "float32", "enforce_eager": True, **device, **(vllm or {})},
        **settings,
    }


@cache
def tokenizer(model):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(model)


@cache
def reference(model):
    import torch
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).requires_grad_(False)


def greedy_ids(network, prompt_ids, max_tokens, **options):
    import torch

    ids = torch.tensor([prompt_ids])
    whole = network.generate(
        ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=max_tokens, **options
    )
    return whole[0, len(prompt_ids) :].tolist()


@asynccontextmanager
async def started(settings, vocabulary=None, grant=None):
    model = ModelSettings(**settings)
    engine = create_engine(model, grant or Grant(footprint=Footprint(sleeps=ON_GPU)))
    capacity = await engine.start()
    words = tokenizer(vocabulary or model.model)
    try:
        yield Subject(engine, capacity, words.encode, words.decode, words.eos_token_id)
    finally:
        await engine.close()


def embed_request(prompt_ids, method="pooled"):
    return EmbedRequest(model="model", prompt_ids=prompt_ids, method=method)
