"""Usage and keys."""

import csv
import time
from datetime import datetime

import pytest
from playwright.async_api import expect

from tests.support.api import HI
from tests.support.browser import button, go_to

pytestmark = pytest.mark.asyncio(loop_scope="session")


def chat(site, secret, **fields):
    body = {"model": "sim", "messages": HI, "max_tokens": 3, **fields}
    return site.api.post("/v1/chat/completions", json=body, headers={"Authorization": secret})


async def test_an_operator_makes_a_key_sees_its_budget_run_out_and_revokes_it(page, site):
    await site.open(page, view="keys")
    await expect(page.locator("#key-list tr", has_text="bob")).to_contain_text("The keys file")
    await expect(button(page, "Revoke bob")).to_have_count(0)
    await button(page, "New key").press("Enter")
    await page.keyboard.type("cara")
    await page.get_by_label("Tokens a day").fill("10")
    await page.get_by_label("Requests a minute").fill("60")
    await page.get_by_label("Expires").fill("2099-01-02T03:04")
    await page.get_by_label("Models, with").fill("sim, smal")
    await page.keyboard.press("Enter")
    await expect(page.locator("#key-form-error")).to_contain_text("Models: no model is named 'smal'.")
    await page.get_by_label("Models, with").fill("sim, small")
    await button(page, "Save").dblclick()
    await expect(page.locator("#secret")).to_be_visible()
    secret = await page.inner_text("#secret")
    await button(page, "Copy").click()
    await expect(page.locator("#copied")).to_have_text("Copied.")
    await page.keyboard.press("Escape")
    await expect(page.locator("html")).not_to_contain_text(secret)

    assert [(await chat(site, secret)).status_code for _ in range(2)] == [200, 429]
    await button(page, "Refresh").click()
    row = page.locator("#key-list tr", has_text="cara")
    await expect(row).to_contain_text("of 10 tokens today: used up")
    await expect(row).to_contain_text("The storemade by operator")

    await button(page, "Change cara").click()
    await page.get_by_label("Tokens a day").fill("")
    await button(page, "Save").click()
    await expect(page.locator("#key-changes li").first).to_contain_text("changed cara. Tokens a day: removed")
    key = (await site.api.get("/keys/cara")).json()
    assert key["own_limits"] == {"requests_per_minute": 60, "models": ["sim", "small"]}
    assert key["expires_at"] == datetime(2099, 1, 2, 3, 4).timestamp()

    page.on("dialog", lambda question: question.accept())
    await button(page, "Rotate cara").click()
    await expect(page.locator("#secret")).to_be_visible()
    second = await page.inner_text("#secret")
    await button(page, "Done").click()
    assert [(await chat(site, each)).status_code for each in (secret, second)] == [401, 200]
    await button(page, "Revoke cara").click()
    await expect(row.locator(".pill")).to_have_text("revoked")
    assert (await chat(site, second)).status_code == 401

    await button(page, "New key").click()
    await page.keyboard.type("cara\n")
    await page.get_by_label("earlier key's stored items").check()
    await button(page, "Save").click()
    await expect(row.locator(".pill")).to_have_text("active")


async def test_yesterdays_heaviest_user_is_first_and_a_client_sees_only_its_own(page, site, monkeypatch):
    ledger, heavy = site.service.ledger, "<u>heavy</u>"
    await ledger.settled()
    monkeypatch.setattr(ledger, "clock", lambda: time.time() - 86400)
    replies = [await chat(site, "ann-secret", user=user) for user in ("light", heavy, heavy)]
    await chat(site, "bob-secret", model="small")
    await ledger.settled()
    monkeypatch.undo()
    tokens, names = replies[0].json()["usage"]["total_tokens"], page.locator("#usage-totals td:first-child")

    await site.open(page, view="usage")
    await page.get_by_label("Period").select_option("Yesterday")
    await expect(names).to_have_text(["ann", "bob"])
    await page.locator("[name=by]").select_option("Model")
    await expect(names).to_have_text(["sim", "small"])
    await page.locator("[name=by]").select_option("User")
    await page.get_by_label("Only the key").fill("ann")
    await page.keyboard.press("Enter")
    await expect(names).to_have_text([heavy, "light"])
    await expect(page.locator("#usage-totals td:nth-child(2)")).to_have_text([f"{2 * tokens}", f"{tokens}"])
    await expect(page.locator("#usage-chart rect").first).to_contain_text(f"{heavy}: {2 * tokens}")

    await page.get_by_label("API key").fill("bob-secret")
    assert "heavy" not in await page.content()
    await page.get_by_label("Period").select_option("Last 30 days")
    await expect(names).to_have_text(["bob"])
    async with page.expect_download() as download:
        await button(page, "Download CSV").click()
    rows = csv.DictReader((await (await download.value).path()).read_text("utf-8-sig").splitlines())
    assert {(row["api_key_id"], row["model"]) for row in rows} == {("bob", "small")}
    await go_to(page, "Keys")
    await expect(page.locator("#key-list b")).to_have_text(["bob"])
    await expect(page.get_by_role("button")).to_have_text(["Refresh"])
