"""The figures, the GPUs, and how the page serves a phone, a keyboard and a screen reader."""

import re
import time

import pytest
from axe_playwright_python.async_playwright import Axe
from axe_playwright_python.base import AxeResults
from msgspec.structs import replace
from playwright.async_api import expect

from serve_app.core.fleet_events import FleetEvent
from serve_app.core.status import Demand, Download, HostStatus, ReplicaStatus, TargetStatus, WorkerStatus
from tests.support.browser import button, go_to, say
from tests.support.fleet import Bench
from tests.support.local import until

pytestmark = pytest.mark.asyncio(loop_scope="session")

PHONE, LAPTOPS = (
    {"width": 390, "height": 844},
    [{"width": 1280, "height": 800}, {"width": 1366, "height": 650}],
)
WCAG_AA = {"runOnly": ["wcag2a", "wcag2aa", "wcag21a", "wcag21aa", "wcag22aa"], "resultTypes": ["violations"]}


def crowd(status, models=200):
    """Two models to a GPU, of which one is awake. `sim` is still being downloaded."""
    sim = status.models[0]
    for number in range(models):
        name, state = f"model-{number}", ("awake", "asleep")[number % 2]
        replica = ReplicaStatus(id=f"r{number}", state="running" if state == "awake" else "asleep")
        status.models.append(replace(sim, name=name, replicas=[replica]))
        if state == "awake":
            status.hosts.append(HostStatus(id=f"h{number}", node="node", gpu_ids=[str(number // 2)]))
        reason = "A request waits." if state == "awake" else f"model-{number - 1} needs the GPU."
        share = 0.9 if state == "awake" else 0.02
        worker = WorkerStatus(id=replica.id, model=name, state=state, share=share, reason=reason)
        status.hosts[-1].workers.append(worker)
    status.events += [
        FleetEvent(1, "replica_lost", "Its process is gone.", "model-0", "r"),
        FleetEvent(2, "replica_slept", "model-6 needs the GPU.", "model-7", "r7"),
    ]
    sim.replicas = [ReplicaStatus(id="new", state="starting", download=Download(2**30, 2**32))]
    sim.first_token = TargetStatus(
        first_token_s=3,
        miss_share=0.05,
        actual_miss_share=0.12,
        cause="no_gpu",
        explanation="No GPU was free.",
    )


async def test_an_outage_leaves_a_gap_and_an_event_and_the_p95_stays_under_the_slowest(page, site, caplog):
    last_words = Bench().gateway.heartbeat()
    last_words.models = {"other": replace(last_words.models["sim"], demand=Demand(running=2))}
    site.backend._controller.post_gateway(last_words)
    await site.open(page)
    await page.locator("#model").select_option("small")
    for wait_s in [5.1] * 40 + [5.5] * 40:
        site.service.recorder.time_to_first_token.labels("small").observe(wait_s)
    await expect(page.locator("#first-token .amber")).to_contain_text(["5,500 p95"])
    await expect(page.locator("#decisions li").last).to_contain_text(re.compile(r"1 replica\..*min_replicas"))

    site.wire.cut()
    await expect(page.locator("#fleet .figures")).to_have_text("– ready– starting")
    site.wire.mend()

    await expect(page.locator("#fleet .green polyline")).to_have_count(2)
    await expect(page.locator("#events")).to_contain_text(re.compile(r"Gateway lost \(.*, 2 requests\)"))
    assert "Gateway lost" in caplog.text


async def test_a_frozen_replica_is_explained_in_the_chat_and_its_loss_is_in_view(page, site, monkeypatch):
    write, _ = site.dictate(monkeypatch, name := "<i>fragile</i>")
    await site.open(page)
    await page.locator("#model").select_option(name)
    await say(page, "Hello")
    write("Half")
    await expect(page.locator(".answer")).to_have_text("Half")
    await expect(page.locator("#about")).to_contain_text("engine")  # events in the first status are not news

    monkeypatch.setattr(site.runner(name), "beat", lambda now_s: None)

    await expect(page.locator(".assistant")).to_contain_text("The reply has paused.")
    await expect(page.locator(".assistant")).to_contain_text("The replica has stopped answering.")
    await expect(page.locator("#announcer")).to_contain_text("Replica lost")
    await expect(page.locator("#problem")).to_contain_text(name)
    for size in LAPTOPS:
        await page.set_viewport_size(size)
        await expect(page.locator("#events li", has_text="Replica lost")).to_be_in_viewport(ratio=1)
        await expect(page.locator("#decisions li").first).to_be_in_viewport(ratio=1)
    monkeypatch.undo()
    await until(lambda: not any(model.problem for model in site.backend.status().models))


async def test_it_shows_the_target_a_download_and_each_gpu_among_200_models(page, site, monkeypatch):
    site.dictate(monkeypatch)
    await site.alter_status(page, crowd)
    await site.open(page)
    await say(page, "Hello")

    aim = "12% late in the last dayThe aim is that at most 5% take over 3 s. No GPU was free."
    await expect(page.locator("#target")).to_have_text(aim)
    await expect(page.locator("#replicas")).to_contain_text("downloading 25% of 4.0 GiB")
    await expect(page.locator(".assistant")).to_contain_text("a replica to start. It is downloading 25%")
    await expect(page.locator("#events")).not_to_contain_text("model-7")

    await go_to(page, "GPUs")
    await expect(page.locator("#gpu-summary")).to_contain_text(re.compile("100 GPUs, 20. models.*100 asleep"))
    await page.get_by_placeholder("model's name").fill("model-7")
    await expect(page.locator("#hosts h2")).to_have_text([f"GPU {each}" for each in (3, 35, 36, 37, 38, 39)])
    await expect(page.locator("#hosts section").first.locator("li")).to_have_text(
        ["model-6awake90%A request waits.", "model-7asleep2%model-6 needs the GPU."]
    )
    await expect(page.locator("#swaps span")).to_have_text(["Slept (model-7, r7) model-6 needs the GPU."])
    await page.locator("#hosts").get_by_role("link", name="model-7", exact=True).press("Enter")
    await expect(page.locator("#replicas td").first).to_have_text("r7")


async def test_a_selection_stays_and_nothing_is_announced_while_only_figures_change(page, site):
    def tick(status):
        status.models[0].replicas[0].tokens_per_second = time.time()

    await site.alter_status(page, tick)
    await site.open(page)
    await page.locator("#replicas td").first.select_text()
    await page.evaluate("""() => {
      const observer = new MutationObserver(() => (window.announced = true));
      for (const live of document.querySelectorAll("[role=status], [role=alert], [role=log]"))
        observer.observe(live, { subtree: true, childList: true, characterData: true });
    }""")

    rate = page.locator("#replicas td").last
    await expect(rate).not_to_have_text(await rate.inner_text())

    assert await page.evaluate("[getSelection().toString().trim(), window.announced]") == ["local-1", None]


async def test_on_a_phone_the_chat_is_under_the_model_and_send_keeps_its_corner(page, site):
    await site.open(page)
    for size in (*LAPTOPS, PHONE):
        await page.set_viewport_size(size)
        await expect(page.locator("#model")).to_be_in_viewport(ratio=1)
        await expect(button(page, "Send")).to_be_in_viewport(ratio=1)
        send, prompt = [await page.locator(id).bounding_box() for id in ("#send", "#prompt")]
        assert send["x"] + send["width"] == pytest.approx(prompt["x"] + prompt["width"], abs=1)
        assert 0 < send["y"] - prompt["y"] - prompt["height"] < 20
    assert send["height"] >= 44


@pytest.mark.parametrize(("size", "scheme"), [(PHONE, "light"), (LAPTOPS[0], "dark")])
async def test_every_view_meets_wcag_aa_and_fits_the_width(page, site, size, scheme):
    async def check():
        results = AxeResults(await page.evaluate("(options) => axe.run(options)", WCAG_AA))
        assert results.violations_count == 0, results.generate_report()
        assert await page.evaluate("document.documentElement.scrollWidth") <= size["width"]

    await site.api.post("/keys", json={"name": f"spent-{scheme}", "tokens_per_day": 0})
    await site.alter_status(page, lambda status: crowd(status, 4))
    await page.set_viewport_size(size)
    await page.emulate_media(color_scheme=scheme)
    await site.open(page)
    await page.evaluate(Axe().axe_script)
    await say(page, "Hello")
    await expect(page.locator(".count")).to_contain_text("3 tokens")
    await check()
    for view, last in (("GPUs", "#swaps b"), ("Usage", "#usage-totals td"), ("Keys", "#key-changes b")):
        await go_to(page, view)
        await expect(page.locator(last).first).to_be_visible()
        await check()
    await button(page, "New key").click()
    await check()
