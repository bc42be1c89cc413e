"""Headless Chromium, for the tests of `/ui`."""

from contextlib import asynccontextmanager

from playwright.async_api import async_playwright, expect

from tests.support.programs import need

expect.set_options(timeout=30_000)

_FLAGS = [
    # No name resolves, so neither the page nor the browser can reach beyond this machine.
    *("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"),
    *("--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"),
]


@asynccontextmanager
async def chromium():
    async with (
        async_playwright() as playwright,
        await playwright.chromium.launch(executable_path=need("chromium"), args=_FLAGS) as browser,
    ):
        yield browser


@asynccontextmanager
async def new_page(browser):
    """It fails if a script crashes, or if the page's own policy refuses something."""
    faults = []
    async with await browser.new_page(viewport={"width": 1280, "height": 800}) as page:
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        yield page
    assert faults == []


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


async def say(page, text):
    await page.get_by_label("Message").fill(text)
    await page.get_by_label("Message").press("Enter")


async def go_to(page, view):
    await page.get_by_role("link", name=view, exact=True).click()
