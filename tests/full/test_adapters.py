"""Adapters on the `transformers` engine, beside PEFT."""

import asyncio

import pytest
from safetensors.torch import load_file, save_file

from serve_app.config.file import parse_live
from serve_app.config.settings import Settings
from serve_app.core.errors import InvalidRequest
from serve_app.core.request import Sampling
from serve_app.engines import create_engine
from serve_app.gateway.frontend.task import Task
from serve_app.local import local_service
from serve_app.models.adapter_files import WEIGHTS
from tests.support.adapters import edit_config, make_adapter, with_peft
from tests.support.real_models import GPT2, SMOL, greedy_ids, reference, tokenizer

PROMPT, TOKENS = "The forebay holds water ahead of the", 8
KINDS = {
    SMOL: {
        "attention": {},
        "uneven": {
            "target_modules": "all-linear",
            "use_rslora": True,
            "lora_alpha": 2,
            "rank_pattern": {"down_proj": 4},
            "alpha_pattern": {r"layers\.1\d\.self_attn\.k_proj": 6},
        },
    },
    GPT2: {
        "convolutions": {"target_modules": ["c_attn", "c_fc"], "fan_in_fan_out": True},
        "embeddings": {"target_modules": ["wte", "lm_head"], "lora_alpha": 64, "embeddings": True},
    },
}


def serving(model, folders):
    settings = Settings(models=[{"model": model, "name": "base", "engine": "transformers", "lora": True}])
    adapters = {name: {"model": "base", "path": str(folder)} for name, folder in folders.items()}
    return local_service(settings, parse_live({"adapters": adapters}, settings), create_engine)


async def ids(service, name):
    task = Task(prompts=[PROMPT], model=name, max_tokens=TOKENS, sampling=Sampling(temperature=0))
    return (await (await service.prepare(task)).collect())[0].token_ids


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("model", KINDS)
async def test_two_adapters_and_the_base_model_side_by_side_equal_peft(model, tmp_path):
    network, prompt_ids = reference(model), tokenizer(model).encode(PROMPT)
    expected, folders = {"base": greedy_ids(network, prompt_ids, TOKENS)}, {}
    for seed, (name, config) in enumerate(KINDS[model].items()):
        folders[name] = make_adapter(model, tmp_path / name, seed, network, **config)
        with with_peft(network, folders[name]) as tuned:
            expected[name] = greedy_ids(tuned, prompt_ids, TOKENS)
    misfits = _misfits(network, tmp_path) if model == SMOL else {}

    async with serving(model, folders | {name: tmp_path / name for name in misfits}) as service:
        for name, why in misfits.items():
            with pytest.raises(InvalidRequest, match=f"'{name}' is refused: .*{why}"):
                await ids(service, name)
        replies = await asyncio.gather(*(ids(service, name) for name in expected))
        described = await service.adapters.describe(service.backend.status())

    assert replies == list(expected.values())
    assert len(set(map(tuple, replies))) == 3
    assert {each.name for each in described if each.state == "refused"} == set(misfits)


def _misfits(network, folder):
    edit_config(make_adapter(SMOL, folder / "renamed", 0, network), base_model_name_or_path=GPT2)
    make_adapter(SMOL, folder / "narrow", 0, network)
    tensors = load_file(path := folder / "narrow" / WEIGHTS)
    save_file({name: each[:64].clone() if "lora_B" in name else each for name, each in tensors.items()}, path)
    make_adapter(SMOL, folder / "retrained", 0, network, embeddings=True, target_modules=["embed_tokens"])
    tensors = load_file(path := folder / "retrained" / WEIGHTS)
    tensors["base_model.model.model.embed_tokens.base_layer.weight"][7] += 1
    save_file({name: each.clone() for name, each in tensors.items()}, path.with_suffix(".new"))
    path.with_suffix(".new").replace(path)
    return {"retrained": "its own weights", "renamed": "trained on", "narrow": "another base model"}
