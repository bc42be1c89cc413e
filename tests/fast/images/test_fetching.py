"""Images behind web addresses, from a server that the test starts on loopback."""

import asyncio
from contextlib import asynccontextmanager

import pytest
from pydantic import ValidationError

from serve_app.config.jobs import JobSettings
from serve_app.config.live import LiveSettings
from serve_app.core.errors import InvalidRequest
from serve_app.core.prompt import ImagePart
from serve_app.gateway.frontend.images.fetching import _allowed
from serve_app.gateway.frontend.images.sources import read_files
from serve_app.gateway.jobs.stored import open_store
from tests.support.jobs import stored_api
from tests.support.pictures import plain


@asynccontextmanager
async def image_host():
    """Gives its port, and the paths that were asked for."""
    asked = []

    async def answer(reader, writer):
        asked.append(path := (await reader.readuntil(b"\r\n\r\n")).split()[1].decode())
        moved = {"/moved": "/cat", "/round": "/round", "/away": f"http://localhost:{port}/cat"}.get(path)
        if path == "/silent":
            await reader.read()
        elif moved:
            writer.write(f"HTTP/1.0 302 Found\r\nLocation: {moved}\r\n\r\n".encode())
        elif path.startswith("/busy") and asked.count(path) <= int(path[-1]):
            writer.write(b"HTTP/1.0 503 Service Unavailable\r\n\r\n")
        elif path == "/gone":
            writer.write(b"HTTP/1.0 404 Not Found\r\n\r\n")
        else:
            writer.write(b"HTTP/1.0 200 OK\r\n\r\n" + plain())
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        port = server.sockets[0].getsockname()[1]
        yield port, asked


async def fetch(port, *paths, hosts=("127.0.0.1",), **limits):
    live = LiveSettings(http={"image_hosts": list(hosts)}, limits={"image_fetch_s": 300, **limits})
    return await read_files([ImagePart(f"http://127.0.0.1:{port}{path}", "here") for path in paths], live)


async def test_nothing_is_fetched_until_its_host_is_listed():
    async with image_host() as (port, asked):
        with pytest.raises(InvalidRequest, match=r"fetches none.*http.image_hosts"):
            await fetch(port, "/cat", hosts=())
        with pytest.raises(InvalidRequest, match=r"it is on 127.0.0.1, which http.image_hosts lacks"):
            await fetch(port, "/cat", hosts=["localhost"])
        assert asked == []

        assert await fetch(port, "/moved", "/cat?key=a%2Fb%7E") == [plain()] * 2
        assert "/cat?key=a%2Fb%7E" in asked


async def test_a_fetch_has_limits_on_redirects_size_and_time():
    async with image_host() as (port, asked):
        with pytest.raises(InvalidRequest, match=r"it redirects to localhost"):
            await fetch(port, "/away")
        with pytest.raises(InvalidRequest, match=r"more than 3 times"):
            await fetch(port, "/round")
        assert asked == ["/away", *["/round"] * 4]
        with pytest.raises(InvalidRequest, match=r"answered 404"):
            await fetch(port, "/gone", "/silent")
        with pytest.raises(InvalidRequest, match=r"limits.image_bytes"):
            await fetch(port, "/cat", "/cat", image_bytes=len(plain()) + 1)
        with pytest.raises(InvalidRequest, match=r"limits.image_fetch_s"):
            await fetch(port, "/silent", image_fetch_s=0.02)


def test_a_listed_host_matches_by_its_whole_name():
    hosts = LiveSettings(
        http={"image_hosts": ["CDN.test", "*.pictures.test", "store.test:9000"]}
    ).http.image_hosts

    for url in ("https://cdn.TEST:8443/a b.png", "http://a.b.pictures.test/", "http://store.test:9000/"):
        assert _allowed(url, None, hosts, "here").host.lower().endswith(".test")
    for url in (
        "http://mycdn.test/",
        "http://cdn.test@other.test/",
        "http://pictures.test/",
        "http://store.test",
    ):
        with pytest.raises(InvalidRequest, match=r"image_hosts lacks"):
            _allowed(url, None, hosts, "here")
    with pytest.raises(ValidationError, match=r"is not a host"):
        LiveSettings(http={"image_hosts": ["https://cdn.test/"]})


async def test_stored_work_asks_again_a_few_times_when_a_host_is_in_trouble(tmp_path, monkeypatch):
    def chat(path):
        image = {"type": "image_url", "image_url": {"url": f"http://127.0.0.1:{port}{path}"}}
        return {"messages": [{"role": "user", "content": [image]}], "max_tokens": 1}

    monkeypatch.setattr("serve_app.gateway.jobs.attempt._REFETCH_AFTER_S", (0, 0))
    store = await open_store(JobSettings(path=str(tmp_path / "jobs.db")))
    options = {
        "model": {"simulated": {"takes_images": True}},
        "live": {"http": {"image_hosts": ["127.0.0.1"]}},
    }
    async with image_host() as (port, asked), stored_api(store, **options) as api:
        lines = [{"custom_id": path, "body": chat(path)} for path in ("/busy2", "/busy9", "/gone")]
        _, output, _ = await api.finish(await api.start(lines, "/v1/chat/completions"))
        job = await api.jobs.runsync(chat("/busy1"))
    await store.close()

    assert ([line["custom_id"] for line in output], job["status"]) == (["/busy2"], "COMPLETED")
    assert (asked.count("/busy9"), asked.count("/gone")) == (3, 1)
