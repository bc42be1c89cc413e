"""`/ui` on a real cluster. All that needs no Ray is in tests/full/ui."""

import os
import signal
import sys

from playwright.async_api import expect

from tests.support.browser import chromium, go_to, new_page, say
from tests.support.processes import running
from tests.support.programs import ROOT
from tests.support.server import forebay_up


async def test_it_shows_why_a_real_cluster_scaled_and_what_it_lost(tmp_path):
    """With FOREBAY_SCREENSHOT set to a path, this also takes the README's picture."""
    with forebay_up(ROOT / "configs/sim.yaml") as server:
        async with chromium() as browser, new_page(browser) as page:
            await page.goto(server.url)
            await expect(page.locator("#decisions li").last).to_contain_text("min_replicas")
            load = f"-m load {server.url} --rate 10 --max-tokens 220 --duration 300 --no-plots --out"
            with running([sys.executable, *load.split(), tmp_path], tmp_path / "load.log"):
                await expect(page.locator("#replicas .running")).to_have_count(4, timeout=90_000)
                decision = server.status()["models"][0]["decisions"][-1]
                await expect(page.locator("#decisions")).to_contain_text(decision["reason"])
                await go_to(page, "GPUs")
                await expect(page.locator("#hosts .pill.awake")).to_have_count(4)
                await expect(page.locator("#swaps")).to_contain_text("Started (sim")
                await go_to(page, "Overview")

                victim = max(server.replicas(), key=lambda replica: replica["running"])
                os.kill(victim["pid"], signal.SIGKILL)
                for title in ("Replica lost", "Requests migrated"):
                    await expect(page.locator("#events")).to_contain_text(f"{title} (sim, {victim['id']}")
                if path := os.environ.get("FOREBAY_SCREENSHOT"):
                    await photograph(page, path)

            await page.get_by_label("Max tokens").fill("4000")
            await say(page, "Go on and on")
            await expect(page.locator(".answer").last).not_to_be_empty()
            os.kill(server.status()["gateway_pids"][0], signal.SIGKILL)

            await expect(page.locator(".assistant").last).to_contain_text("The reply was cut off")
            await expect(page.locator("#events")).to_contain_text("Gateway lost", timeout=90_000)
            assert "Gateway lost" in server.output()


async def photograph(page, path):
    await page.set_viewport_size({"width": 1360, "height": 960})
    await expect(page.locator("#queue .figures .amber b")).to_have_text("0", timeout=150_000)
    await page.wait_for_timeout(20_000)
    await page.get_by_label("Max tokens").fill("60")
    await say(page, "What is a forebay?")
    await expect(page.locator(".count")).to_contain_text("60 tokens")
    await page.screenshot(path=path)
