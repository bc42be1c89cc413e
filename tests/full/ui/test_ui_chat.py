"""The playground."""

import re
from base64 import b64encode

import pytest
from playwright.async_api import expect

from serve_app.core.errors import GenerationFailed
from tests.support.browser import button, say
from tests.support.local import until
from tests.support.pictures import plain

pytestmark = pytest.mark.asyncio(loop_scope="session")

HAND_OVER = """(target, [kind, name, type, text]) => {
  const data = new DataTransfer();
  data.items.add(new File([Uint8Array.from(atob(text), (each) => each.charCodeAt(0))], name, { type }));
  const options = { clipboardData: data, dataTransfer: data, bubbles: true, cancelable: true };
  const events = kind === "paste" ? [new ClipboardEvent(kind, options)]
    : ["dragover", "drop"].map((each) => new DragEvent(each, options));
  return events.every((event) => !target.dispatchEvent(event));
}"""


async def hand_over(target, kind, data, name="a.png", media_type="image/png"):
    """Paste or drop a file. The page must keep the browser from opening it."""
    assert await target.evaluate(HAND_OVER, [kind, name, media_type, b64encode(data).decode()])


async def exchange(page, text):
    """Say something, wait for the whole reply, and give the texts of the request that was answered."""
    async with page.expect_response(lambda each: "chat/completions" in each.url and each.ok) as answered:
        await say(page, text)
    await expect(page.locator(".assistant").last).to_contain_text("first token in")
    await expect(button(page, "Send")).to_be_enabled()
    return [each["content"] for each in (await answered.value).request.post_data_json["messages"]]


async def test_a_client_gets_its_own_models_and_a_note_in_place_of_figures(page, site):
    await page.goto(site.url)
    assert page.url == f"{site.url}/ui"
    assert (await site.api.get("/")).json() == {"Hello": "World!"}
    await expect(page.locator("#health")).to_have_text("Key needed")
    await expect(page.locator("#overview-view .no-figures")).to_contain_text("without an operator's key")
    await page.get_by_label("API key").fill("wrong")
    await expect(page.locator("#problem")).to_have_text("The API key is not valid.")

    await page.get_by_label("API key").fill("ann-secret")
    await expect(page.locator("#model option")).to_have_text(
        ["sim", "small", "<i>fragile</i>", "ears", "tuned"]
    )
    await page.get_by_label("API key").fill("bob-secret")
    await expect(page.locator("#model option")).to_have_text(["small"])

    assert await exchange(page, "Hello") == ["Hello"]
    await expect(page.locator("#overview-view .no-figures")).to_contain_text("This key shows no figures")
    assert "No replica" not in await page.inner_text("body")


async def test_each_model_has_its_own_chat_and_a_reload_keeps_it_until_the_key_changes(page, site):
    await site.open(page)
    await exchange(page, "To the first")
    await page.locator("#model").select_option("embedder")
    await expect(page.get_by_label("Message")).to_be_hidden()
    await page.locator("#model").select_option("tuned")
    await page.get_by_label("Temperature").fill("0.2")
    await hand_over(page.get_by_label("Message"), "paste", plain())
    assert len(await exchange(page, "To the adapter")) == 1
    await page.get_by_label("Message").fill("A draft")
    shown = await page.inner_text("#messages")

    await page.reload()

    await expect(page.locator("#model")).to_have_value("tuned")
    await expect(page.locator(".user img")).to_have_js_property("naturalWidth", 64)
    await expect(page.get_by_label("Temperature")).to_have_value("0.2")
    await expect(page.get_by_label("Message")).to_have_value("A draft")
    assert await page.inner_text("#messages") == shown
    assert len(await exchange(page, "Again")) == 3

    await page.get_by_label("Message").fill("A draft")
    await page.get_by_label("API key").fill("")

    left = await page.evaluate("document.querySelector('main').textContent + JSON.stringify(sessionStorage)")
    assert not re.search("To the|Again|draft|tuned|local-|min_replicas|operator-secret|generated", left)
    assert await page.evaluate("localStorage.length + document.cookie.length") == 0


async def test_a_picture_comes_by_button_or_drop_and_a_pdf_is_refused(page, site, monkeypatch):
    write, requests = site.dictate(monkeypatch)
    await site.open(page)
    async with page.expect_file_chooser() as chooser:
        await button(page, "Add picture").press("Enter")
    await (await chooser.value).set_files({"name": "r.png", "mimeType": "image/png", "buffer": plain("red")})
    await hand_over(page.get_by_role("heading", name="Playground"), "drop", plain("blue"))
    for name, media_type in (("rent.pdf", "application/pdf"), ("renamed.png", "image/png")):
        await hand_over(page.locator("#transcript"), "drop", b"%PDF-1.7", name, media_type)
        await expect(page.locator("#chat-error")).to_contain_text(f"Not attached: {name}.")
    await expect(page.locator("#attached img")).to_have_count(2)
    await button(page, "Remove picture 1").click()

    for text in ("What is it?", "Sure?"):
        write("A square."), write(None)
        await exchange(page, text)

    assert [[image.data for image in each.images] for each in requests] == [[plain("blue")]] * 2


async def test_a_message_that_is_not_taken_stays_as_the_draft(page, site):
    await site.open(page)
    await page.locator("#model").select_option("small")
    await hand_over(page.get_by_label("Message"), "paste", plain())

    async def refused(text, pictures, why):
        await say(page, text)
        await expect(page.locator("#chat-error")).to_have_text(f"Not sent. {why}")
        await expect(page.get_by_label("Message")).to_have_value(text)
        await expect(page.locator("#attached img")).to_have_count(pictures)
        await expect(page.locator(".message")).to_have_count(0)

    await refused("Look", 1, "This model does not take pictures.")
    await page.locator("#model").select_option("sim")
    for _ in range(4):
        await hand_over(page.get_by_label("Message"), "paste", plain())
    await refused("Five", 5, "The request has 5 images, and the limit is 4. Send fewer.")
    site.wire.cut()
    await refused("Anyone there?", 5, "The server cannot be reached.")


async def test_a_chat_goes_on_past_the_context_and_says_what_it_left_out(page, site):
    await site.open(page)
    await page.locator("#model").select_option("small")
    await page.get_by_label("Max tokens").fill("20")
    for letter in "abc":
        sent = await exchange(page, letter * 170)

    assert sent[::2] == ["b" * 170, "c" * 170]
    await expect(page.locator(".left-out .user")).to_contain_text(["aaaThe model no longer sees this"])
    await expect(page.locator(".assistant").last).to_contain_text("1 earlier exchange had to be left out")

    await say(page, "x" * 600)
    await expect(page.locator("#chat-error")).to_contain_text("too long for this model")
    await page.get_by_label("Max tokens").fill("999999")
    assert (await exchange(page, "d"))[::2] == ["b" * 170, "c" * 170, "d"]


async def test_a_fifth_photo_pushes_out_the_first_and_a_reload_keeps_the_text(page, site, tmp_path):
    await site.open(page)
    for number, colour in enumerate(("red", "green", "blue", "white", "black")):
        (path := tmp_path / f"{colour}.png").write_bytes(plain(colour) + bytes(4_000_000 * (number == 4)))
        await page.locator("#picture-files").set_input_files(path)
        sent = await exchange(page, colour)

    assert [isinstance(content, list) for content in sent[::2]] == [False, True, True, True, True]
    await expect(page.locator(".user").first).to_contain_text("no longer sees the pictures")
    await page.reload()
    await expect(page.locator(".user").last).to_contain_text("blackThe pictures here were too large to keep")


async def test_only_stop_stops_a_reply_and_it_never_sends(page, site, monkeypatch):
    write, requests = site.dictate(monkeypatch)
    await site.open(page)
    await page.get_by_label("Message").fill("One")
    await button(page, "Send").dblclick(delay=50)
    write("Half")
    await expect(page.locator(".answer")).to_have_text("Half")
    await page.get_by_label("Message").fill("A half-written dr")
    await page.get_by_label("Max tokens").press("Enter")
    write(" and whole"), write(None)
    await expect(page.locator(".answer")).to_have_text("Half and whole")
    await expect(button(page, "Stop")).to_be_disabled()
    await button(page, "Stop").click(force=True)
    await expect(page.get_by_label("Message")).to_have_value("A half-written dr")

    await say(page, "Two")
    write("Begun")
    await expect(page.locator(".answer").last).to_have_text("Begun")
    await page.get_by_label("Temperature").fill("")
    await button(page, "Stop").click()

    figures = re.compile(r"Begun5 tokens, first token in [\d,]+ msStopped\.")
    await expect(page.locator(".assistant").last).to_have_text(figures)
    await until(lambda: site.backend.status().models[0].running == 0)
    assert len(requests) == 2


async def test_a_message_that_is_stopped_before_its_first_token_is_marked(page, site, monkeypatch):
    _, requests = site.dictate(monkeypatch)
    await site.open(page)
    await say(page, "First")
    await until(lambda: requests)
    await button(page, "Stop").click()
    await expect(page.locator(".left-out .user")).to_contain_text("FirstThe model will not see this")
    monkeypatch.undo()

    assert await exchange(page, "Second") == ["Second"]


async def test_markup_stays_text_and_a_broken_reply_says_why(page, site, monkeypatch):
    markup = '<img src=x onerror="document.title=1"><b>鱻🦩</b>'
    write, _ = site.dictate(monkeypatch)
    await site.open(page)
    await say(page, "<u>first</u>")
    write(markup)
    await expect(page.locator(".answer")).to_have_text(markup)
    write(GenerationFailed("The engine gave up."))
    await expect(page.locator(".assistant .red")).to_have_text("The engine gave up.")
    assert await page.locator("img, i, u, #messages b").count() == 0

    await say(page, "Again")
    write("Half")
    await expect(page.locator(".answer").last).to_have_text("Half")
    site.wire.cut()

    await expect(page.locator(".assistant").last).to_contain_text("The reply was cut off")
    await expect(page.locator("#health")).to_have_text("Unreachable")
