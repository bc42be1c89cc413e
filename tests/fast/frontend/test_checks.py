import pytest

from serve_app.core.errors import ContextExceeded, InvalidRequest, ModelNotFound
from serve_app.core.prompt import Chat, Regex
from serve_app.core.request import Sampling
from serve_app.core.simulated import VOCAB_SIZE
from serve_app.gateway.frontend.embedding import EmbedOptions
from serve_app.gateway.frontend.task import Task
from tests.support.text import scripted_service, write_llama_style_model

HI = Chat([{"role": "user", "content": "hi"}])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", float("nan")),
        ("temperature", -0.1),
        ("temperature", 2.1),
        ("top_p", 1.1),
        ("top_k", -2),
        ("top_k", 2**63),
        ("min_p", float("inf")),
        ("presence_penalty", 3),
        ("frequency_penalty", -3),
        ("repetition_penalty", 0),
        ("seed", 2**63),
        pytest.param("seed", 10**5000, id="unprintable seed"),
        ("min_tokens", -1),
        ("min_tokens", 9),
        ("logprobs", 21),
        ("prompt_logprobs", -1),
        ("logprob_token_ids", (5,)),
        ("logit_bias", {VOCAB_SIZE: 1}),
        ("logit_bias", {1: float("nan")}),
        ("logit_bias", dict.fromkeys(range(1025), 1)),
        ("stop_token_ids", (-1,)),
        ("stop_token_ids", tuple(range(101))),
    ],
)
async def test_sampling_out_of_range_is_refused_by_name(name, value):
    service = await scripted_service()

    with pytest.raises(InvalidRequest, match=name) as refusal:
        await service.prepare(Task(prompts=["a"], max_tokens=8, sampling=Sampling(**{name: value})))
    assert refusal.value.param == name


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"prompts": []}, "empty list"),
        ({"prompts": [""]}, "is empty"),
        ({"prompts": [[]]}, "is empty"),
        ({"prompts": [[-1]]}, "out of vocabulary"),
        ({"prompts": [[1, "2"]]}, "must be integers"),
        ({"prompts": ["a\ud83d"]}, "not valid Unicode"),
        ({"prompts": [Chat([{"role": "user", "content": "\ud83d"}])]}, "'messages' is not valid Unicode"),
        ({"prompts": ["a"] * 2049}, "2049 texts.*2048"),
        ({"prompts": ["a"] * 200, "n": 32}, "6400 places.*4096"),
        ({"n": 512}, "1 to 128.*512"),
        ({"n": 0}, "1 to 128"),
        ({"max_tokens": -2}, "max_tokens"),
        ({"stop": ["a"] * 65}, "65 strings.*64"),
        ({"stop": ["a" * 1025]}, "1025 characters.*1024"),
        ({"stop": ["\ud83d"]}, "'stop' is not valid Unicode"),
        ({"constraint": Regex("a"), "sampling": Sampling(ignore_eos=True)}, "'ignore_eos' cannot go"),
        ({"constraint": Regex("a"), "sampling": Sampling(min_tokens=1)}, "'min_tokens' cannot go"),
    ],
)
async def test_a_bad_task_is_refused_with_the_cause(fields, cause):
    service = await scripted_service()

    with pytest.raises(InvalidRequest, match=cause):
        await service.prepare(Task(**{"prompts": ["a"], **fields}))


@pytest.mark.parametrize(
    ("prompt", "max_tokens", "cause"),
    [
        ("a" * 4090, 10, "4090 tokens.*Cut 4 tokens"),
        ([1] * 4096, None, "no room for a reply"),
        ("a", 4096, "4095 fit"),
        ("a" * 30_000, 1, "30000 characters"),
        ("a" * 5_000_000, 1, "5000000 characters"),
    ],
    ids=["sum", "prompt", "reply", "long", "hopeless"],
)
async def test_the_context_holds_prompt_and_reply(prompt, max_tokens, cause):
    service = await scripted_service()

    with pytest.raises(ContextExceeded, match=cause):
        await service.prepare(Task(prompts=[prompt], max_tokens=max_tokens))


async def test_requests_carry_plain_settings_one_id_and_a_seed_for_each_choice():
    service = await scripted_service()
    service.backend.ids = [1]
    sampling = Sampling(seed=2**63 - 1, top_k=-1, temperature=1e-30)
    run = await service.prepare(Task(prompts=["a", "bc"], n=2, sampling=sampling, key_name="ana"))
    await run.collect()
    await run.collect()
    first, again = service.backend.requests[:4], service.backend.requests[4:]

    assert [request.sampling.seed for request in first] == [2**63 - 1, -(2**63)] * 2
    assert [request.max_tokens for request in first] == [4095, 4095, 4094, 4094]
    assert {(r.sampling.top_k, r.sampling.temperature) for r in first} == {(0, 0)}
    assert [ticket.key_name for ticket in service.backend.tickets] == ["ana", "ana"]
    assert len({request.id for request in first}) == 1
    assert again[0].id != first[0].id


@pytest.mark.parametrize(("name", "value"), [("min_p", 0.1), ("logit_bias", {5: 1.0})])
async def test_what_speculation_cannot_apply_is_refused_before_it_queues(tmp_path, name, value):
    write_llama_style_model(tmp_path)
    service = await scripted_service(
        {"model": str(tmp_path), "vllm": {"speculative_config": {"method": "ngram"}}}
    )

    with pytest.raises(InvalidRequest, match=f"speculative decoding.*{name}"):
        await service.prepare(Task(prompts=["hi"], sampling=Sampling(**{name: value})))
    assert (await service.prepare(Task(prompts=["hi"]))).prompt_ids


async def test_a_prompt_has_exactly_one_bos(tmp_path):
    write_llama_style_model(tmp_path)
    service = await scripted_service({"model": str(tmp_path)})
    run = await service.prepare(Task(prompts=[HI, "hi"]))
    bare = await service.prepare(Task(prompts=["hi"], add_special_tokens=False))

    assert [(ids[0], ids.count(1)) for ids in run.prompt_ids] == [(1, 1), (1, 1)]
    assert bare.prompt_ids == [run.prompt_ids[1][1:]]


@pytest.mark.parametrize("words", [2000, 100_000])
async def test_truncating_keeps_bos_and_the_newest_tokens(tmp_path, words):
    backend = write_llama_style_model(tmp_path)
    service = await scripted_service({"model": str(tmp_path)})
    prompt = "hi " * words + "end"
    run = await service.prepare(Task(prompts=[prompt], max_tokens=24, truncate_prompt=True))

    assert run.prompt_ids == [[1, *backend.encode(prompt[-6000:]).ids[-999:]]]
    assert run.prompt_text(0) == prompt


async def test_chat_needs_a_template_which_a_setting_can_give(tmp_path):
    write_llama_style_model(tmp_path, chat_template=None)
    folder = str(tmp_path)
    service = await scripted_service(
        {"model": folder}, {"model": folder, "name": "set", "chat_template": "{{ messages[0].content }}!"}
    )

    assert (await service.prepare(Task(prompts=[HI], model="set"))).prompt_text(0) == "hi!"
    with pytest.raises(InvalidRequest, match="no chat template"):
        await service.prepare(Task(prompts=[HI]))


async def test_models_are_found_by_name_and_task():
    service = await scripted_service(
        {"model": "vectors", "engine": "simulated", "task": "embed"}, {"model": "chat", "engine": "simulated"}
    )

    assert (service.model(None).name, service.model(None, "embed").name) == ("chat", "vectors")
    with pytest.raises(ModelNotFound, match="vectors, chat"):
        service.model("other")
    with pytest.raises(InvalidRequest, match=r"serves embeddings.*chat"):
        service.model("vectors")


async def test_a_long_input_is_cut_only_on_request(tmp_path):
    write_llama_style_model(tmp_path / "plain")
    backend = write_llama_style_model(tmp_path / "sentence")
    (tmp_path / "sentence/sentence_bert_config.json").write_text(
        '{"max_seq_length": 8, "do_lower_case": true}'
    )
    service = await scripted_service(
        *({"model": str(tmp_path / name), "name": name, "task": "embed"} for name in ("sentence", "plain"))
    )
    options = {"key_name": "ana", "method": "pooled"}
    cut = await service.embed(
        ["HI " * 2000, [1, 6]], EmbedOptions(keep_tokens=-1), model="sentence", **options
    )

    assert cut.vectors == [backend.encode("hi " * 9).ids[:8], [1, 6]]
    assert cut.prompt_tokens == 10
    with pytest.raises(ContextExceeded):
        await service.embed(["hi " * 1100], EmbedOptions(), model="plain", **options)
    for foreign_ids in ([1, 9999], [5, 6]):
        with pytest.raises(InvalidRequest, match="check_embedding_ctx_length=False"):
            await service.embed([foreign_ids], EmbedOptions(), model="plain", **options)
