"""KV cache beyond the GPU, on the simulated engine and a real folder."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from pydantic import ValidationError

from serve_app.config.model import ModelSettings
from serve_app.core.errors import ConfigError, StartFailed
from serve_app.engines.block_folder import BlockFolder, BlockNames
from serve_app.engines.simulated import SimulatedEngine
from serve_app.engines.vllm.arguments import engine_arguments
from serve_app.engines.vllm.tiers import weights_digest
from tests.support.fleet import Bench, collect, make_request

PROMPT_TOKENS = 1024


def prompt(number):
    return [number, *(index % 200 for index in range(PROMPT_TOKENS - 1))]


def names_of(token_ids, owner="a", images=()):
    (names := BlockNames(4, owner, images)).follow(token_ids)
    return names


def bytes_in(folder):
    return sum(path.stat().st_size for path in folder.glob("*/??/*"))


async def cached_tokens(generate, request):
    return sum([event.cached_tokens async for event in generate(request)])


async def test_a_migration_loads_its_prompt_and_the_gateway_expects_that(tmp_path):
    bench = await Bench(shared_cache=str(tmp_path)).add("first")
    task, ids = bench.start(request := make_request(prompt(1), max_tokens=40))
    while len(ids) < 20:
        await asyncio.sleep(0.001)
    await bench.add("second")

    bench.kill("first")

    await bench.pass_time(0.25)
    (attempt,) = bench.pool().dispatcher.directory.placements["second"].attempts.values()
    assert attempt.need.prefill_tokens < PROMPT_TOKENS / 3
    assert await task == await bench.undisturbed(request)
    stats = bench.engines["second"].stats()
    assert stats.prefix_queried_tokens - stats.loaded_tokens < PROMPT_TOKENS / 10


async def test_a_folder_gives_no_key_or_model_anothers_blocks(tmp_path):
    async def found(model, salt):
        engine = SimulatedEngine(ModelSettings(model=model, engine="simulated", shared_cache=str(tmp_path)))
        tokens = await cached_tokens(engine.generate, make_request(prompt(1)[:64], 2, cache_salt=salt))
        await engine.close()
        return tokens

    assert [await found(*each) for each in (("m", "a"), ("m", "b"), ("n", "a"), ("m", "a"))] == [0, 0, 0, 64]


async def test_a_prompt_goes_to_the_replica_whose_host_memory_has_it_until_that_sleeps():
    bench = await Bench(kv_tokens=1200, host_cache_gib=1).add("first")
    for number in range(4):
        await collect(bench.gateway.generate(make_request(prompt(number), 1)))
    await bench.add("second", "third")

    for number in range(3):
        assert await cached_tokens(bench.gateway.generate, make_request(prompt(number), 1)) == PROMPT_TOKENS

    engine = bench.engines["first"]
    assert engine.stats().loaded_tokens > 2 * PROMPT_TOKENS
    await engine.sleep(keep_weights=True)
    await engine.wake()
    assert await cached_tokens(engine.generate, make_request(prompt(0), 1)) == 0


def test_a_name_depends_on_the_owner_and_on_all_before_it():
    tokens = list(range(13))
    (grown := names_of(tokens[:6])).follow(tokens)
    assert grown == (names := names_of(tokens)) and len(names) == 3

    assert set(names).isdisjoint(names_of(tokens, "b") + names_of([9, *tokens[1:]]))
    with_images = [names_of(tokens, images=[(5, digest)]) for digest in "xy"]
    assert [len(set(each)) for each in zip(names, *with_images, strict=True)] == [1, 3, 3]


def test_one_changed_byte_of_a_folders_weights_is_another_version(tmp_path):
    model, digests = ModelSettings(model=str(tmp_path)), []
    for byte in (b"a", b"b", b"a"):
        (tmp_path / "model.safetensors").write_bytes(bytes(10**6) + byte + bytes(10**4))
        digests.append(weights_digest(model))

    assert digests[0] == digests[2] != digests[1]


def test_writers_together_keep_to_the_limit_and_delete_only_blocks(tmp_path):
    (own := tmp_path / "ab").mkdir()
    (own / "notes").touch()

    def write(owner):
        for name in names_of(range(200), owner):
            BlockFolder(str(tmp_path), 10_000).write({name: bytes(96)})

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(write, "abc"))

    assert 8_000 < bytes_in(tmp_path) <= 10_000 + 2 * 100  # a sweep cannot see what others are writing
    assert (own / "notes").exists()


def test_the_blocks_that_were_used_last_stay(tmp_path):
    folder, (used, stale, new) = (
        BlockFolder(str(tmp_path), 1000),
        (names_of(range(16), each) for each in "abc"),
    )
    folder.write(dict.fromkeys(used + stale, bytes(96)))
    for path in tmp_path.glob("*/??/*"):
        os.utime(path, (0, 0))
    folder.touch(used)
    (tmp_path / "forebay-kv" / "used").unlink()  # the count of bytes is made again

    folder.write(dict.fromkeys(new, bytes(96)))

    assert folder.count(used) == folder.count(new) == 4 and bytes_in(tmp_path) == 900


def test_a_block_of_another_layout_or_with_a_flipped_bit_is_never_read(tmp_path):
    folder = BlockFolder(str(tmp_path), 1000)
    folder.write({"aa": b"one", "bb": b"two", "cc": b"three"})
    (path,) = tmp_path.glob("*/bb/*")
    path.write_bytes(path.read_bytes().replace(b"two", b"twn"))

    assert [folder.read(name) for name in ("aa", "bb", "dd")] == [b"one", None, None]
    assert BlockFolder(str(tmp_path), 1000, layout="other").read("cc") is None
    assert not path.exists(), "so that it can be written again"


async def test_a_folder_that_is_not_mounted_fails_the_start(tmp_path):
    model = ModelSettings(model="m", engine="simulated", shared_cache=str(tmp_path / "missing"))
    with pytest.raises(StartFailed, match="'shared_cache'"):
        await SimulatedEngine(model).start()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"host_cache_gib": 8, "shared_cache": "/kv"}, "Keep one"),
        ({"vllm": {"kv_offloading_size": 8, "kv_transfer_config": {"kv_role": "kv_both"}}}, "Keep one"),
        ({"shared_cache": "kv"}, "shared_cache"),
        ({"shared_cache": "/kv", "task": "embed"}, "models that generate"),
        ({"host_cache_gib": 8, "engine": "transformers"}, "only its own KV cache"),
        ({"host_cache_gib": 8, "gpus_per_replica": 0}, "in host memory already"),
    ],
)
def test_a_tier_that_cannot_work_is_refused(settings, message):
    with pytest.raises((ValidationError, ConfigError), match=message):
        engine_arguments(ModelSettings(model="m", **settings))


def test_host_memory_is_vllms_own_tier():
    connector = engine_arguments(ModelSettings(model="m", host_cache_gib=2))["kv_transfer_config"]

    assert connector["kv_connector"] == "OffloadingConnector"
    assert connector["kv_connector_extra_config"] == {"cpu_bytes_to_use": 2**31}
