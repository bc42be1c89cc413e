"""Opening a store: old files keep working, and what cannot work is refused with its cause."""

import asyncio
import json
import socket
import sqlite3
import stat
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace as Mount

import psutil
import pytest

from serve_app.config.jobs import JobSettings
from serve_app.core.errors import StartFailed
from serve_app.gateway.jobs.deployment import Site
from serve_app.gateway.jobs.sqlite_file import connect
from serve_app.gateway.jobs.stored import open_store
from tests.support.agents import named_events
from tests.support.jobs import QUICK, eventually, job_input, stored_api, text_of
from tests.support.local import until
from tests.support.redis_server import RedisServer

THEN = replace(QUICK, clock=lambda: 1010.0, write_events=1024)
INSTANT = {"context_tokens": 4096, "simulated": {"step_ms": 0}}


def database(path, script):
    with closing(sqlite3.connect(path)) as db:
        db.executescript(script)
    return JobSettings(path=str(path))


@pytest.fixture
def format_1():
    """A finished job, one cut off by a kill, and a queued one. Never write it anew: users have such files."""
    return Path(__file__).with_name("format-1.sql").read_text()


def restore(commit, kind, path, redis_server):
    """A store that this commit wrote, with the ids of its items and the replies that it gave for them."""
    lines = (Path(__file__).parent / "stores" / f"{commit}.{kind}.jsonl").read_text().splitlines()
    recorded, *dump = map(json.loads, lines)
    if kind == "sqlite":
        database(path, "\n".join(dump))
    else:
        for command in dump:
            redis_server.client.execute_command(*command)
    return JobSettings(store=kind, path=str(path)), recorded["ids"], recorded["replies"]


@pytest.mark.parametrize("kind", ["sqlite", "redis"])
@pytest.mark.parametrize("commit", ["632c75e", "decea44", "5bfdd34"])
async def test_an_earlier_releases_store_opens_whole_and_its_work_goes_on(
    commit, kind, tmp_path, redis_server, monkeypatch
):
    settings, ids, replies = restore(commit, kind, tmp_path / "jobs.db", redis_server)
    stores = await asyncio.gather(*(open_store(settings) for _ in range(3)))
    # Another server on the account is upgraded first. It has neither the model nor the key.
    monkeypatch.setenv("FOREBAY_API_KEYS", "bob:b-secret")
    async with stored_api(
        stores[1], THEN, Site(address="else"), key="b-secret", model={"name": "other"}
    ) as other:
        await other.jobs.runsync(job_input(2))
    monkeypatch.setenv("FOREBAY_API_KEYS", "alice:a-secret")
    async with stored_api(stores[0], THEN, Site(address="there"), key="a-secret", model=INSTANT) as api:
        for path, reply in replies.items():
            text = (await api.http.get(path)).text
            if path == "/v1/files":  # batches may have added theirs by now
                assert all(file in json.loads(text)["data"] for file in json.loads(reply)["data"])
            else:
                assert text == reply, path

        queued, cut = [await api.jobs.until(ids[f"{name} job"], "COMPLETED") for name in ("queued", "cut")]
        counts = [item["usage"]["output"] for items in cut["output"] for item in items]
        assert (counts, counts[-1]) == (sorted(set(counts)), 12)
        assert text_of(cut["output"]) == text_of((await api.jobs.runsync(job_input(12)))["output"])
        assert 0 < len(rest := await api.jobs.take(cut["id"])) < len(cut["output"])
        assert rest == cut["output"][-len(rest) :]
        assert queued["output"][0][0]["usage"]["output"] == 13
        health = (await api.jobs.get("health")).json()["jobs"]
        assert health == {"completed": 4, "failed": 2, "inProgress": 0, "inQueue": 0, "retried": 1}
        if commit != "632c75e":
            await check_responses_and_batches(api, ids)
        assert await (await api.service.ledger.settled()).knows("alice")
    for store in stores:
        await store.close()


async def test_an_earlier_releases_batch_is_left_to_a_server_that_has_its_model(tmp_path):
    settings, ids, _ = restore("decea44", "sqlite", tmp_path / "jobs.db", None)
    batches = (store := await open_store(settings)).of("batch")
    before = await batches.get(ids["cut batch"])

    async def handed_back():
        batch = await batches.get(before.id)
        return batch.version > before.version + 1 and batch.runner is None and batch

    async with stored_api(store, THEN, model={"name": "other"}):
        after = await eventually(handed_back)
    await store.close()

    assert (after.finished, after.details) == (False, before.details)


async def check_responses_and_batches(api, ids):
    for name, tokens in (("queued", 13), ("cut", 12)):
        events = named_events(await api.http.get(f"/v1/responses/{ids[f'{name} response']}?stream=true"))
        assert [event["sequence_number"] for event in events] == list(range(len(events)))
        assert events[-1]["response"]["usage"]["output_tokens"] == tokens
        assert (
            events[-1]["response"]["output"][0]["content"]
            == (await api.respond(tokens)).json()["output"][0]["content"]
        )
    assert (await api.respond(previous_response_id=ids["plain response"])).is_success
    for name, custom_ids in (("cut", ["a", "c"]), ("fresh", ["c"])):
        _, output, errors = await api.finish(ids[f"{name} batch"])
        assert (sorted(line["custom_id"] for line in output), errors) == (custom_ids, [])
    assert len((await api.http.get("/v1/batches")).json()["data"]) == 5


async def test_a_migration_that_fails_changes_nothing_and_one_that_ran_does_not_run_again(tmp_path, format_1):
    settings = database(path := tmp_path / "jobs.db", f"{format_1} CREATE TABLE deployments (in_the_way);")
    before = path.read_bytes()
    with pytest.raises(StartFailed):
        await open_store(settings)
    assert path.read_bytes() == before

    database(path, "DROP TABLE deployments;")
    for _ in range(2):
        store = await open_store(settings)
        assert await store.usage() == {"anonymous": (3, 213 + 432 + 102)}
        await store.close()


def on_disk(folder):
    return b"".join(path.read_bytes() for path in folder.glob("jobs.db*") if path.is_file())


async def test_deleted_text_leaves_the_disk(tmp_path, format_1, monkeypatch):
    leftover = (
        "PRAGMA secure_delete = OFF; CREATE TABLE gone AS SELECT printf('%.90000c', 'q'); DROP TABLE gone;"
    )
    settings = database(tmp_path / "jobs.db", format_1 + leftover)
    assert b"q" * 99 in on_disk(tmp_path)
    monkeypatch.setattr("serve_app.gateway.jobs.sqlite_store._ERASE_BYTES", 500_000)
    async with stored_api(store := await open_store(settings), model=INSTANT) as api:
        assert b"q" * 99 not in on_disk(tmp_path)
        small, large = [
            (await api.upload(text)).json()["id"]
            for text in (b"small secret" * 30_000, b"large secret" * 90_000)
        ]
        response = (await api.respond(input="told in confidence")).json()["id"]
        assert all(text in on_disk(tmp_path) for text in (b"small secret", b"large secret", b"in confidence"))

        await api.http.delete(f"/v1/files/{small}")
        await api.http.delete(f"/v1/responses/{response}")
        assert not any(text in on_disk(tmp_path) for text in (b"small secret", b"in confidence"))
        await api.http.delete(f"/v1/files/{large}")
        await until(lambda: b"large secret" not in on_disk(tmp_path), 10)
    await store.close()


@pytest.mark.parametrize(
    ("file_system", "journal"), [("ext4", "wal"), ("nfs4", "delete"), ("fuse.sshfs", "delete")]
)
def test_commits_are_synced_and_only_a_local_disk_gets_a_write_ahead_log(
    tmp_path, monkeypatch, file_system, journal
):
    database(tmp_path / "jobs.db", "PRAGMA journal_mode = WAL;")
    mounts = [Mount(mountpoint="/", fstype="xfs"), Mount(mountpoint=str(tmp_path), fstype=file_system)]
    monkeypatch.setattr(psutil, "disk_partitions", lambda **_: mounts)

    with closing(connect(tmp_path / "jobs.db")) as db:
        assert db.execute("SELECT * FROM pragma_journal_mode, pragma_synchronous").fetchone() == (journal, 3)


@pytest.mark.parametrize("state", ["full", "read-only"])
async def test_a_redis_that_takes_no_writes_stops_only_the_writes(redis_server, state):
    async with stored_api(store := await open_store(JobSettings(store="redis"))) as api:
        file_id = (await api.upload(b"kept")).json()["id"]
    await store.close()
    with socket.create_server(("127.0.0.1", 0)) as silent_primary:
        if state == "full":
            redis_server.client.config_set("maxmemory", "100kb")
        else:
            redis_server.client.replicaof(*silent_primary.getsockname())
        try:
            store = await open_store(JobSettings(store="redis"))
            async with stored_api(store, site=Site(cluster="next"), model=INSTANT) as api:
                refusal = await api.jobs.post("run", input=job_input())

                assert (refusal.status_code, f"Redis is {state}" in refusal.text) == (503, True)
                assert (await api.respond()).json()["store"] is False
                assert (await api.http.get(f"/v1/files/{file_id}/content")).text == "kept"
                assert (await api.http.delete(f"/v1/files/{file_id}")).is_success == (state == "full")
            await store.close()
        finally:
            redis_server.client.config_set("maxmemory", "0")
            redis_server.client.replicaof("NO", "ONE")


async def test_a_redis_that_keeps_nothing_on_disk_is_refused_unless_that_is_meant(tmp_path, monkeypatch):
    with RedisServer(tmp_path) as server:
        monkeypatch.setenv("FOREBAY_REDIS_URL", server.url)
        server.client.config_set("appendonly", "no", "save", "")

        with pytest.raises(StartFailed, match="nothing on disk"):
            await open_store(JobSettings(store="redis"))
        await (await open_store(JobSettings(store="redis", redis_may_forget=True))).close()


async def test_a_newer_file_is_refused_and_left_alone(tmp_path, format_1):
    settings = database(path := tmp_path / "jobs.db", f"{format_1} PRAGMA user_version = 3;")
    before = path.read_bytes()

    with pytest.raises(StartFailed, match=r"format 3.*Upgrade Forebay"):
        await open_store(settings)
    assert path.read_bytes() == before


async def test_a_file_that_is_no_job_store_is_refused(tmp_path):
    with pytest.raises(StartFailed, match="another program's database"):
        await open_store(database(tmp_path / "other.db", "CREATE TABLE notes (text);"))
    (tmp_path / "notes.txt").write_text("Some notes. " * 100)
    for path in (tmp_path / "notes.txt", tmp_path, tmp_path / "notes.txt" / "jobs.db"):
        with pytest.raises(StartFailed, match=r"jobs\.path"):
            await open_store(JobSettings(path=str(path)))


async def test_gateways_that_start_together_share_one_private_file(tmp_path, monkeypatch):
    monkeypatch.setenv("FOREBAY_STATE_DIR", str(tmp_path / "state"))

    for store in await asyncio.gather(*(open_store(JobSettings()) for _ in range(4))):
        await store.close()

    assert stat.S_IMODE((tmp_path / "state" / "jobs.db").stat().st_mode) == 0o600


async def test_a_locked_file_does_not_block_the_event_loop(sqlite, tmp_path):
    with closing(sqlite3.connect(tmp_path / "jobs.db", isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        writing = asyncio.create_task(sqlite.renew("runner", 60))
        await asyncio.sleep(0.01)

        assert not writing.done()
    await writing
    assert await sqlite.leased("runner")


async def test_a_newer_redis_format_is_refused(redis_server):
    redis_server.client.set("forebay:jobs:format", 3)

    with pytest.raises(StartFailed, match=r"format 3.*Upgrade Forebay"):
        await open_store(JobSettings(store="redis"))


async def test_a_redis_that_evicts_keys_is_refused(redis_server):
    redis_server.client.config_set("maxmemory", "1gb", "maxmemory-policy", "allkeys-lru")
    try:
        with pytest.raises(StartFailed, match="noeviction"):
            await open_store(JobSettings(store="redis"))
    finally:
        redis_server.client.config_set("maxmemory", "0", "maxmemory-policy", "noeviction")


@pytest.mark.parametrize("form", ["", "hunter2", "redis://:hunter2@{host}x", "redis://who:hunter2@{host}"])
async def test_a_bad_redis_address_is_named_without_its_password(redis_server, monkeypatch, form):
    monkeypatch.setenv("FOREBAY_REDIS_URL", form.format(host=redis_server.url.split("/")[2]))

    with pytest.raises(StartFailed, match="FOREBAY_REDIS_URL") as refusal:
        await open_store(JobSettings(store="redis"))
    assert "hunter2" not in str(refusal.value)
