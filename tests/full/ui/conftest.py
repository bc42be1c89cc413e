"""One server with no Ray and one browser, for all the tests of `/ui`."""

import asyncio
from contextlib import asynccontextmanager, suppress

import httpx
import pytest_asyncio
from msgspec.json import encode
from playwright.async_api import expect

from serve_app.core.events import Event
from serve_app.core.simulated import EOS_ID
from serve_app.gateway.api.app import create_app
from serve_app.gateway.api.stored import open_stored
from tests.support.adapters import blank_adapter
from tests.support.browser import chromium, new_page
from tests.support.local import serve_http, simulated_service

SIM = {"max_images": 4, "lora": True, "simulated": {"takes_images": True, "reply_tokens": 3}}
OTHERS = [
    {"model": "embedder", "task": "embed"},
    {"model": "small", "aliases": ["tiny"], "context_tokens": 512, "simulated": {"reply_tokens": 3}},
    {"model": "fragile", "name": "<i>fragile</i>"},
    {"model": "ears", "task": "transcribe"},
]


class Wire:
    """What lies between the browser and the server. To a browser, cutting it is a killed gateway."""

    def __init__(self, port):
        self._port, self._writers, self._is_cut = port, set(), False

    async def connect(self, reader, writer):
        if self._is_cut:
            writer.transport.abort()
            return
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._port)
        await asyncio.gather(self._carry(reader, far_writer), self._carry(far_reader, writer))

    async def _carry(self, reader, writer):
        self._writers.add(writer)
        with suppress(OSError):
            while data := await reader.read(2**20):
                writer.write(data)
        writer.close()
        self._writers.remove(writer)

    def cut(self):
        self._is_cut = True
        for writer in self._writers:
            writer.transport.abort()

    def mend(self):
        self._is_cut = False


class Site:
    def __init__(self, url, service, wire, api):
        self.url, self.service, self.backend, self.wire, self.api = url, service, service.backend, wire, api

    async def open(self, page, key="operator-secret", view=""):
        await page.goto(f"{self.url}/ui#{view}")
        await page.get_by_label("API key").fill(key)
        await expect(page.locator("#model option").first).to_be_attached()

    def runner(self, model):
        return next(runner for name, runner in self.backend._runners.values() if name == model)

    def dictate(self, monkeypatch, model="sim"):
        """The model writes what is put into the queue, and ends at None. Its requests are listed too."""
        pieces, requests = asyncio.Queue(), []

        async def generate(request):
            requests.append(request)
            while (piece := await pieces.get()) is not None:
                if isinstance(piece, Exception):
                    raise piece
                yield Event(list(piece.encode()))
            yield Event([EOS_ID], "stop")

        monkeypatch.setattr(self.runner(model)._engine, "generate", generate)
        return pieces.put_nowait, requests

    async def alter_status(self, page, change):
        """For what only a cluster has. `change` edits the real status before the page gets it."""

        async def answer(route):
            change(status := self.backend.status())
            await route.fulfill(body=encode(status), content_type="application/json")

        await page.route("**/status", answer)


@asynccontextmanager
async def open_site(folder):
    names = ("operator", "ann", "bob")
    (folder / "keys").write_text("\n".join(f"{name}:{name}-secret" for name in names))
    live = {
        "http": {"keys_file": str(folder / "keys")},
        "shares": {"ann": {"role": "client"}, "bob": {"models": ["embedder", "small"]}, "default": {}},
        "adapters": {"tuned": blank_adapter(folder / "tuned")},
        "prices": {"sim": {"input": 2, "output": 8}},
    }
    async with (
        simulated_service(SIM, live, OTHERS, jobs={"path": str(folder / "store.db")}) as service,
        open_stored(service) as stored,
        serve_http(create_app(service, stored)) as url,
        httpx.AsyncClient(base_url=url, headers={"Authorization": "operator-secret"}) as api,
    ):
        wire = Wire(api.base_url.port)
        front = await asyncio.start_server(wire.connect, "127.0.0.1", 0)
        yield Site(f"http://127.0.0.1:{front.sockets[0].getsockname()[1]}", service, wire, api)
        front.close()
        wire.cut()


@pytest_asyncio.fixture(scope="session", loop_scope="session")
async def site(tmp_path_factory):
    async with open_site(tmp_path_factory.mktemp("ui")) as site:
        yield site


@pytest_asyncio.fixture(scope="session", loop_scope="session")
async def browser():
    async with chromium() as browser:
        yield browser


@pytest_asyncio.fixture(loop_scope="session")
async def page(browser, site):
    site.wire.mend()
    urls = []
    async with new_page(browser) as page:
        page.on("request", lambda request: urls.append(request.url))
        yield page
    assert [url for url in urls if not url.removeprefix("blob:").startswith(site.url)] == []
