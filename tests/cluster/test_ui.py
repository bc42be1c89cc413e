"""`/ui` in headless Chromium."""

import os
import re
import signal
import sys
from base64 import b64encode
from contextlib import asynccontextmanager

import pytest
import pytest_asyncio
from playwright.async_api import async_playwright, expect

from serve_app.core.errors import GenerationFailed
from serve_app.gateway.api.app import create_app
from tests.support.api import open_api, script
from tests.support.local import serve_http, simulated_service, until
from tests.support.pictures import plain
from tests.support.processes import running
from tests.support.programs import ROOT, need
from tests.support.server import forebay_up

expect.set_options(timeout=30_000)
pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    async with async_playwright() as playwright:
        # No name resolves, so neither the page nor the browser can reach beyond this machine.
        flags = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
        async with await playwright.chromium.launch(executable_path=need("chromium"), args=flags) as browser:
            yield browser


@pytest_asyncio.fixture(loop_scope="module")
async def page(browser):
    crashes = []
    async with await browser.new_page() as page:
        page.on("pageerror", lambda error: crashes.append(error))
        yield page
    assert crashes == []


@asynccontextmanager
async def visit(page, model=None, live=None, more_models=()):
    async with open_api(model, live, more_models, sockets=True) as api:
        await page.goto(str(api.base_url.join("/ui")))
        yield api


async def say(page, text):
    await page.get_by_label("Message").fill(text)
    await page.get_by_label("Message").press("Enter")


async def test_a_reply_streams_while_the_charts_move_and_stop_frees_its_slot(page):
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    async with visit(page, {"simulated": {"step_ms": 20}}, {"scaling": {"sim": {"min_replicas": 2}}}) as api:
        await expect(page.locator("#replicas tr")).to_have_count(2)
        await page.get_by_label("Max tokens").fill("4000")

        await say(page, "Hello")

        await expect(page.locator(".answer")).to_contain_text(re.compile(r"(\w+ ){5}"))
        await expect(page.locator("#queue .figures")).to_have_text("1running0queued")
        await expect(page.locator("#tokens b")).not_to_have_text("0")
        await expect(page.locator("#first-token .figures")).to_have_text(re.compile(r"[\d,]+mean[\d,]+p95"))
        await expect(page.locator("#fleet polyline")).to_have_count(2)
        await page.get_by_role("button", name="Stop").click()
        await until(lambda: api.service.backend.status().models[0].running == 0)
        await expect(page.locator(".assistant small")).to_have_text("Stopped.")
        assert [url for url in urls if not url.startswith(str(api.base_url))] == []


async def test_with_keys_on_it_asks_for_one_and_then_works(page, monkeypatch):
    monkeypatch.setenv("FOREBAY_API_KEYS", "ann:right")
    async with visit(page) as api:
        script(api, "Hi there")
        await expect(page.locator("#health")).to_have_text("Key needed")
        await page.get_by_label("API key").fill("wrong")
        await expect(page.get_by_role("alert")).to_have_text("The API key is not valid.")

        await page.get_by_label("API key").fill("right")
        await say(page, "Hello")

        await expect(page.locator("#health")).to_have_text("Serving")
        await expect(page.locator(".answer")).to_have_text("Hi there")

        await page.reload()
        await expect(page.locator("#health")).to_have_text("Serving")
        assert await page.evaluate("localStorage.length + document.cookie.length") == 0


async def test_a_clients_key_chats_with_the_models_that_it_may_use(page, monkeypatch):
    monkeypatch.setenv("FOREBAY_API_KEYS", "ann:right,bob:other")
    live = {"shares": {"ann": {"models": ["second"]}}}
    async with visit(page, live=live, more_models=[{"model": "second", "engine": "simulated"}]):
        await page.get_by_label("API key").fill("right")
        await expect(page.locator("#health")).to_have_text("Client key")
        await expect(page.locator("#model option")).to_have_text(["second"])
        await page.get_by_label("Max tokens").fill("3")
        await say(page, "Hello")
        await expect(page.locator(".answer")).not_to_be_empty()


async def test_each_model_has_its_own_conversation(page):
    async with visit(page, more_models=[{"model": "second", "engine": "simulated"}]):
        await expect(page.locator("#model option")).to_have_count(2)
        await page.get_by_label("Max tokens").fill("3")
        await say(page, "To the first")
        await expect(page.locator(".assistant small")).to_contain_text("tokens")

        await page.get_by_label("Model").select_option("second")
        await expect(page.locator(".message")).to_have_count(0)
        async with page.expect_request("**/chat/completions") as sent:
            await say(page, "To the second")
        body = (await sent.value).post_data_json
        assert (body["model"], [turn["content"] for turn in body["messages"]]) == (
            "second",
            ["To the second"],
        )

        await page.get_by_label("Model").select_option("sim")
        await expect(page.locator(".user")).to_have_text(["To the first"])


async def test_markup_stays_text_and_the_conversation_goes_back_to_the_model(page):
    markup = '<img src=x onerror="document.title=1"><b>鱻🦩</b>'
    async with visit(page, {"name": "<i>sim</i>"}) as api:
        requests = script(api, markup)

        await say(page, "<u>first</u>")
        await expect(page.locator(".assistant small")).to_contain_text("tokens")
        await expect(page.locator("#send")).to_have_text("Send")
        await say(page, "second")

        await expect(page.locator(".answer")).to_have_text([markup, markup])
        await expect(page.locator("#model option")).to_have_text("<i>sim</i>")
        assert await page.locator("img, i, u, #messages b").count() == 0
        assert len(requests[1].prompt_ids) > len(requests[0].prompt_ids) + len(markup)


async def test_a_refusal_and_a_broken_stream_show_their_causes(page):
    async with visit(page) as api:
        script(api, "Half a", then=GenerationFailed("The engine gave up."))
        await say(page, "Hello")
        await expect(page.locator(".assistant")).to_have_text("Half aThe engine gave up.")

        await page.get_by_role("button", name="Clear").click()
        await page.get_by_label("Max tokens").fill("999999")
        await say(page, "Hello")

        await expect(page.locator(".assistant")).to_contain_text("context")
        await expect(page.locator("#errors .figures")).to_contain_text("1 context_length_exceeded")


async def test_it_says_when_the_server_is_gone(page):
    async with simulated_service() as service:
        async with serve_http(create_app(service)) as url:
            await page.goto(f"{url}/ui")
            await expect(page.locator("#health")).to_have_text("Serving")

        await expect(page.locator("#health")).to_have_text("Unreachable")


async def test_it_shows_why_a_real_cluster_scaled_and_what_it_lost(page, tmp_path):
    """With FOREBAY_SCREENSHOT set to a path, this also takes the README's picture."""
    with forebay_up(ROOT / "configs/sim.yaml") as server:
        await page.set_viewport_size({"width": 1360, "height": 960})
        await page.goto(f"{server.url}/ui")
        await expect(page.locator("#health")).to_have_text("Serving")
        load = f"-m load {server.url} --rate 10 --max-tokens 220 --duration 300 --no-plots --out {tmp_path}"
        with running([sys.executable, *load.split()], tmp_path / "load.log"):
            await expect(page.locator("#replicas .running")).to_have_count(4, timeout=90_000)

            decision = server.status()["models"][0]["decisions"][-1]
            await expect(page.locator("#decisions")).to_contain_text(decision["reason"])

            victim = max(server.replicas(), key=lambda replica: replica["running"])
            os.kill(victim["pid"], signal.SIGKILL)
            await expect(page.locator("#events")).to_contain_text(f"Replica lost (sim, {victim['id']}")
            await expect(page.locator("#events")).to_contain_text(f"Requests migrated (sim, {victim['id']}")
            if path := os.environ.get("FOREBAY_SCREENSHOT"):
                await expect(page.locator("#queue .amber b")).to_have_text("0", timeout=150_000)
                await page.wait_for_timeout(20_000)
                await page.get_by_label("Max tokens").fill("60")
                await say(page, "What is a forebay?")
                await expect(page.locator(".assistant small")).to_contain_text("tokens")
                await page.screenshot(path=path)


PASTE = """async ([area, text]) => {
  const clipboardData = new DataTransfer();
  const bytes = Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
  clipboardData.items.add(new File([bytes], "image.png", { type: "image/png" }));
  area.dispatchEvent(new ClipboardEvent("paste", { clipboardData, cancelable: true }));
}"""


async def test_a_pasted_image_is_shown_sent_and_kept_in_the_conversation(page):
    async with visit(page, {"simulated": {"takes_images": True}}) as api:
        requests, area = script(api, "A square."), await page.get_by_label("Message").element_handle()
        for colour in ("red", "blue"):
            await page.evaluate(PASTE, [area, b64encode(plain(colour)).decode()])
        await page.get_by_role("button", name="Remove the image").first.click()

        await say(page, "What is it?")
        await expect(page.locator(".assistant small")).to_contain_text("tokens")
        await expect(page.get_by_role("button", name="Send")).to_be_visible()
        await say(page, "Sure?")
        await until(lambda: len(requests) == 2)

        assert [[image.data for image in each.images] for each in requests] == [[plain("blue")]] * 2
        await expect(page.locator(".user img")).to_have_js_property("naturalWidth", 64)
        await expect(page.locator("#attached button")).to_have_count(0)
