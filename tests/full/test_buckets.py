"""Models, tokenizers and adapters from a real S3 server."""

import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from huggingface_hub import constants

from serve_app.config.file import parse_live
from serve_app.config.model import ModelSettings
from serve_app.config.settings import Settings
from serve_app.core.errors import AdapterRefused, StartFailed
from serve_app.core.request import Sampling
from serve_app.engines import create_engine
from serve_app.gateway.frontend.task import Task
from serve_app.gateway.text.model import load_model_text
from serve_app.local import local_service
from serve_app.models import bucket
from serve_app.models.failures import SourceUnavailable
from serve_app.models.hub import adapter_folder, download_progress, weights_bytes, with_local_files
from serve_app.models.versions import pinned
from tests.support.adapters import make_adapter, with_peft
from tests.support.real_models import SMOL, greedy_ids, reference, tokenizer
from tests.support.s3_server import PRIVATE, PUBLIC, S3Server
from tests.support.tiny_model import save_tiny_model

PROMPT, WEIGHTS = "The forebay holds water ahead of the", "model.safetensors"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with S3Server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    save_tiny_model(folder := tmp_path_factory.mktemp("tiny"))
    return folder


@pytest.fixture(autouse=True)
def cache(server, tmp_path, monkeypatch):
    for name, value in server.variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(constants, "HF_HOME", str(tmp_path / "node"))
    return tmp_path / "node"


@pytest.fixture
def prefix(request):
    return f"team a/{request.node.originalname}"


def deployed(url, **settings):
    return pinned(ModelSettings(model=url, engine="transformers", **settings), {})


def weights_of(model):
    return Path(with_local_files(model).model, WEIGHTS).read_bytes()


async def test_a_real_model_and_its_adapter_answer_as_from_their_folders(server, tmp_path):
    network, prompt_ids = reference(SMOL), tokenizer(SMOL).encode(PROMPT)
    expected = {"base": greedy_ids(network, prompt_ids, 6)}
    with with_peft(network, make_adapter(SMOL, tmp_path / "tuned", 0, network)) as tuned:
        expected["tuned"] = greedy_ids(tuned, prompt_ids, 6)
    from_hub = Path(constants.HF_HUB_CACHE, f"models--{SMOL.replace('/', '--')}", "snapshots")
    url = server.upload(next(from_hub.glob(f"*/{WEIGHTS}")).parent, SMOL)
    settings = Settings(models=[{"model": f"{url}/", "name": "base", "engine": "transformers", "lora": True}])
    adapter = {"model": "base", "path": server.upload(tmp_path / "tuned", "tuned")}

    async with local_service(
        settings, parse_live({"adapters": {"tuned": adapter}}, settings), create_engine
    ) as service:
        for name, token_ids in expected.items():
            task = Task(prompts=[PROMPT], model=name, max_tokens=6, sampling=Sampling(temperature=0))
            assert (await (await service.prepare(task)).collect())[0].token_ids == token_ids
    assert expected["base"] != expected["tuned"]


def test_a_gateway_fetches_no_weights_and_an_engine_only_one_form(server, tiny, prefix, cache):
    url = server.upload(tiny, prefix)
    for name in ("pytorch_model.bin", "optimizer.pt", "checkpoint-5/model.safetensors"):
        server.client.put_object(Bucket=PRIVATE, Key=f"{prefix}/{name}", Body=b"unwanted")

    load_model_text(model := deployed(url))

    assert weights_bytes(model) == (tiny / WEIGHTS).stat().st_size
    assert list(cache.rglob("tokenizer.json")) and not list(cache.rglob("*.safetensors"))
    assert sorted(path.name for path in Path(with_local_files(model).model).iterdir()) == sorted(
        path.name for path in tiny.iterdir()
    )


def test_gs_urls_public_buckets_profiles_and_a_tokenizer_of_its_own(server, tiny, tmp_path, monkeypatch):
    public, private = server.upload(tiny, "m", PUBLIC), server.upload(tiny, "tokenizer")
    key, secret = (server.variables[name] for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    for url in (public, public.replace("s3:", "gs:")):
        assert weights_of(deployed(url)) == (tiny / WEIGHTS).read_bytes()

    (tmp_path / "credentials").write_text(f"[ml]\naws_access_key_id={key}\naws_secret_access_key={secret}\n")
    monkeypatch.setenv("AWS_PROFILE", "ml")
    local = with_local_files(deployed(str(tiny), tokenizer=private))

    assert Path(local.tokenizer, "tokenizer.json").is_file() and not Path(local.tokenizer, WEIGHTS).exists()


def test_processes_that_start_together_download_each_byte_once(server, tiny, prefix, tmp_path, monkeypatch):
    model, opened, log = deployed(server.upload(tiny, prefix)), bucket._open, tmp_path / "reads"

    class Counting:
        def __init__(self, url):
            self._store = opened(url)

        def get(self, name, options):
            with log.open("a") as file:
                file.write(f"{name} {options['range']}\n")
            return self._store.get(name, options=options)

    monkeypatch.setattr(bucket, "_open", Counting)
    monkeypatch.setattr(bucket, "_PART_BYTES", 16_384)
    with ThreadPoolExecutor(4) as replicas:  # each takes the file lock as another process would
        copies = list(replicas.map(weights_of, [model] * 4))

    reads = log.read_text().splitlines()
    assert copies == [(tiny / WEIGHTS).read_bytes()] * 4
    assert len(reads) == len(set(reads)) > 5


@pytest.mark.parametrize("variable", ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"])
def test_a_wrong_key_is_named_and_not_shown(server, tiny, prefix, variable, monkeypatch):
    url = server.upload(tiny, prefix)
    with (
        monkeypatch.context() as wrong,
        pytest.raises(StartFailed, match=r"access is refused.*AWS_") as raised,
    ):
        wrong.setenv(variable, "mistyped-value")
        deployed(url)

    assert "mistyped-value" not in str(raised.value) and not isinstance(raised.value, SourceUnavailable)
    assert weights_of(deployed(url))


def test_what_is_missing_is_named_and_a_later_start_succeeds(server, tiny, prefix, tmp_path):
    def refused(url, cause):
        with pytest.raises(StartFailed, match=cause):
            with_local_files(deployed(url))

    refused("s3://no-such-bucket/m", "no such bucket")
    refused(f"s3://{PRIVATE}/{prefix}", "no model's file")
    refused("az://container/m", "only s3:// and gs://")
    folder = shutil.copytree(tiny, tmp_path / "upload", ignore=shutil.ignore_patterns(WEIGHTS))
    refused(url := server.upload(folder, prefix), "has no weights")
    with pytest.raises(AdapterRefused, match="no model's file"):
        adapter_folder(f"{url}/adapter", None)

    shards = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    (folder / f"{WEIGHTS}.index.json").write_text(json.dumps({"weight_map": dict(enumerate(shards))}))
    (folder / shards[0]).write_text("first")
    refused(server.upload(folder, prefix), f"lacks {shards[1]}")
    (folder / shards[1]).write_text("second")
    assert Path(with_local_files(deployed(server.upload(folder, prefix))).model, shards[1]).is_file()


def test_overwritten_files_are_never_mixed_with_the_deployed_ones(server, tiny, prefix, cache):
    model = deployed(url := server.upload(tiny, prefix))
    server.client.put_object(Bucket=PRIVATE, Key=f"{prefix}/{WEIGHTS}", Body=b"n" * weights_bytes(model))

    with pytest.raises(StartFailed, match=f"{WEIGHTS} has been overwritten"):
        with_local_files(model)
    shutil.rmtree(cache)  # as on a new node
    with pytest.raises(StartFailed, match=f"not {model.revision}"):
        with_local_files(model)
    newer = deployed(url)
    assert newer.fingerprint != model.fingerprint and weights_of(newer).startswith(b"nnn")


def test_a_server_that_dies_in_mid_download(server, tiny, prefix, monkeypatch):
    model, whole = deployed(server.upload(tiny, prefix)), deployed(url := server.upload(tiny, "whole"))
    with_local_files(whole)
    load_model_text(model)
    before = download_progress(model).done_bytes

    with monkeypatch.context() as slowly, ThreadPoolExecutor(1) as replica:
        slowly.setattr(bucket, "_PART_BYTES", 64)
        start = replica.submit(with_local_files, model)
        while download_progress(model).done_bytes < before + 10_000 and not start.done():
            time.sleep(0.001)
        server.kill()
        try:
            with pytest.raises(SourceUnavailable, match=f"download of {WEIGHTS} broke off"):
                start.result()
            assert weights_of(deployed(url)), "a cached model starts without its server"
        finally:
            server.start()

    kept = download_progress(model)
    assert before < kept.done_bytes < kept.total_bytes
    assert not (bucket.snapshot(model.model, model.revision).folder / WEIGHTS).exists()
    assert weights_of(model) == (tiny / WEIGHTS).read_bytes() and download_progress(model) is None
