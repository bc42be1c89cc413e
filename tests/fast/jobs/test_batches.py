"""Batches: every request gets exactly one result, whatever happens to its file or its gateway."""

import asyncio
import json
from dataclasses import replace

import pytest

from serve_app.core.errors import QueueFull
from serve_app.gateway.api.openai.batches.work import would_miss_window
from tests.support.jobs import QUICK, batch_line, file_api, json_lines
from tests.support.local import until
from tests.support.metrics import own_sample

INSTANT = {"simulated": {"step_ms": 0}}
ONE_SLOT = {"slots": 1, "context_tokens": 100_000}
STEADY = replace(QUICK, write_events=1024)


def texts(output):
    return {line["custom_id"]: line["response"]["body"]["choices"][0]["text"] for line in output}


def ids(*files):
    return sorted(line["custom_id"] for lines in files for line in lines)


def watch(api, answered=1000):
    """The requests that reach the scheduler from now on. All but the first `answered` wait for ever."""
    seen, run = [], api.service.backend.run
    api.urgencies = []

    async def watched(request, ticket, take):
        seen.append(request)
        api.urgencies.append(ticket.urgency)
        if len(seen) > answered:
            await asyncio.Event().wait()
        await run(request, ticket, take)

    api.service.backend.run = watched
    return seen


async def test_a_file_as_people_save_it_gives_the_same_results(sqlite):
    clean = json_lines([batch_line("a"), batch_line("é\u2028鱻"), batch_line("c")])
    first, second, third = clean.splitlines()
    saved = [
        clean,
        b"\xef\xbb\xbf" + clean.replace(b"\n", b"\r\n") + b"\x1a",
        b"\n \n" + first + b"\n\n\t\r\n\xef\xbb\xbf" + second + b" \r" + third,
        clean.decode().replace("\n", "\r\n").encode("utf-16"),
    ]
    async with file_api(sqlite, STEADY, model=INSTANT) as api:
        ended = [await api.finish(await api.start(content)) for content in saved]

    for batch, output, errors in ended:
        assert batch["request_counts"] == {"total": 3, "completed": 3, "failed": 0}
        assert (texts(output), errors) == (texts(ended[0][1]), [])
    assert ids(ended[0][1]) == ["a", "c", "é\u2028鱻"]


async def test_an_endpoint_may_leave_out_its_version(sqlite):
    line = {
        "custom_id": "a",
        "url": "/chat/completions",
        "body": {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1},
    }
    async with file_api(sqlite, STEADY, model=INSTANT) as api:
        batch, output, _ = await api.finish(await api.start([line], "/chat/completions"))

    assert (batch["endpoint"], ids(output)) == ("/v1/chat/completions", ["a"])


async def test_a_result_names_the_fields_that_had_no_effect(sqlite):
    async with file_api(sqlite, STEADY, model=INSTANT) as api:
        _, output, _ = await api.finish(await api.start([batch_line("a", 1), batch_line("b", 1, novel=1)]))

    assert {line["custom_id"]: line["response"].get("ignored") for line in output} == {
        "a": None,
        "b": ["novel"],
    }


async def test_a_bad_line_fails_alone_and_says_why(sqlite):
    def line(custom_id, **changes):
        return json.dumps(batch_line(custom_id) | changes).encode()

    bad = [
        (line("cut")[:-9], "cut", "not valid JSON"),
        (line("latin").replace(b"Hello", b"H\xe9llo"), "latin", "UTF-8"),
        (line("good"), None, "custom_id 'good'"),
        (line(None), None, "'custom_id' must"),
        (b"42", None, "JSON object"),
        (line("get", method="GET"), "get", "POST"),
        (line("url", url="/v1/embeddings"), "url", "/v1/completions"),
        (line("flat", max_tokens=3), "flat", "'max_tokens'"),
        (line("none", body=None), "none", "'body'"),
        (line("stream", body={"prompt": "a", "stream": True}), "stream", "cannot stream"),
        (line("model", body={"prompt": "a", "model": "other"}), "model", "not served"),
        (line("range", body={"prompt": "a", "temperature": -1}), "range", "temperature"),
        (line("long", body={"prompt": "a" * 600_000}), "long", "limits.body_bytes"),
    ]
    content = b"\n".join([line("good"), b"", *(text for text, _, _ in bad), line("last")])
    async with file_api(sqlite, STEADY, model=INSTANT, live={"limits": {"body_bytes": 5000}}) as api:
        batch, output, errors = await api.finish(await api.start(content))

    assert (batch["status"], ids(output)) == ("completed", ["good", "last"])
    assert batch["request_counts"] == {"total": len(bad) + 2, "completed": 2, "failed": len(bad)}
    errors.sort(key=lambda result: result["error"]["line"])
    for number, (result, (_, custom_id, cause)) in enumerate(zip(errors, bad, strict=True), 3):
        assert (result["error"]["line"], result["custom_id"]) == (number, custom_id)
        assert cause in result["response"]["body"]["error"]["message"]


async def test_a_file_that_is_no_batch_fails_whole(sqlite):
    causes = {
        b"\r\n\r\n": "no requests",
        json.dumps([batch_line("a")], indent=2).encode(): "JSON Lines",
        json_lines(map(batch_line, "abc")): "jobs.batch_requests",
        "{}\n".encode("utf-16") + b"\0": "UTF-16",
    }
    async with file_api(sqlite, STEADY, jobs={"batch_requests": 2}) as api:
        for content, cause in causes.items():
            batch, output, errors = await api.finish(await api.start(content))

            assert (batch["status"], output, errors) == ("failed", [], [])
            assert cause in batch["errors"]["data"][0]["message"]


async def test_a_batch_outlives_restarts_and_its_deleted_input(connect):
    lines = [batch_line(f"r{number:02}", 2) for number in range(12)]
    async with file_api(await connect(), model=INSTANT) as api:
        watch(api, answered=0)
        batch_id = await api.start(lines)
        batch = await api.until(batch_id, lambda batch: batch["status"] == "in_progress")
        await api.http.delete(f"/v1/files/{batch['input_file_id']}")
    async with file_api(await connect(), model=INSTANT) as api:
        watch(api, answered=3)
        await api.until(batch_id, lambda batch: batch["request_counts"]["completed"] >= 3)
    async with file_api(await connect(), STEADY, model=INSTANT) as api:
        requests = watch(api)
        batch, output, errors = await api.finish(batch_id)

        assert (ids(output), errors) == (ids(lines), [])
        assert len(requests) == 9
        assert batch["usage"]["output_tokens"] == 24
        assert await api.stored.files.index.ids("owned", "anonymous") == [batch["output_file_id"]]
        assert (await api.stored.batches.get(batch_id, "anonymous")).step_bytes == 0


async def test_a_gateway_that_stops_while_writing_the_files_leaves_none_behind(sqlite, monkeypatch):
    async def hang(*_):
        written.set()
        await asyncio.Event().wait()

    written, lines = asyncio.Event(), [batch_line("a"), batch_line("b", stream=True)]
    with monkeypatch.context() as stall:
        stall.setattr("serve_app.gateway.api.openai.batches.work.hold_file", hang)
        async with file_api(sqlite, model=INSTANT) as api:
            batch_id = await api.start(lines)
            await written.wait()
    async with file_api(sqlite, model=INSTANT) as api:
        _, output, errors = await api.finish(batch_id)

        assert (ids(output), ids(errors)) == (["a"], ["b"])
        assert len((await api.http.get("/v1/files")).json()["data"]) == 3


@pytest.mark.parametrize("ending", ["cancelled", "expired"])
async def test_a_batch_that_is_stopped_keeps_its_results_and_lists_the_rest(sqlite, ending):
    now, lines = 1000.0, [batch_line("done", 1), *(batch_line(f"r{n:02}", 90_000) for n in range(30))]
    async with file_api(sqlite, replace(STEADY, clock=lambda: now), model=ONE_SLOT) as api:
        batch_id = await api.start(lines)
        await api.until(batch_id, lambda batch: batch["request_counts"]["completed"])
        if ending == "cancelled":
            assert (await api.http.post(f"/v1/batches/{batch_id}/cancel")).json()["status"] == "cancelling"
        else:
            now += 24 * 3600
        batch, output, errors = await api.finish(batch_id)

        assert (batch["status"], batch[f"{ending}_at"]) == (ending, now)
        assert (ids(output), ids(output, errors)) == (["done"], ids(lines))
        assert {(line["response"], line["error"]["code"]) for line in errors} == {(None, f"batch_{ending}")}
        assert await until(lambda: api.service.backend.status().models[0].running == 0)


async def test_a_batch_is_preemptible_work_until_it_would_miss_its_window(sqlite):
    now = 1000.0
    async with file_api(sqlite, replace(STEADY, clock=lambda: now), model=ONE_SLOT) as api:
        requests = watch(api)
        await api.start([batch_line(f"r{number}", 90_000) for number in range(100)])
        await until(lambda: len(requests) == 10)
        now += 3 * 3600
        await until(lambda: len(requests) == 20)

        assert api.urgencies == ["preemptible"] * 10 + ["due"] * 10
        first_tokens = "forebay_time_to_first_token_seconds_count", {"model": "sim"}
        assert own_sample(api.service.recorder, *first_tokens) == 0


@pytest.mark.parametrize(
    ("done", "watched_h", "late"), [(0, 1, False), (0, 2.1, True), (300, 6, True), (330, 6, False)]
)
def test_a_batch_is_late_by_its_pace_so_far(done, watched_h, late):
    left_s = (24 - watched_h) * 3600

    assert would_miss_window(1100 - done, done, watched_s=watched_h * 3600, left_s=left_s) == late


async def test_a_request_that_the_queue_turns_away_waits(sqlite):
    async with file_api(sqlite, STEADY, model=INSTANT) as api:
        refusals, run = [QueueFull("Full.", 0)] * 3, api.service.backend.run

        def busy(*arguments):
            if refusals:
                raise refusals.pop()
            return run(*arguments)

        api.service.backend.run = busy
        _, output, errors = await api.finish(await api.start([batch_line("a"), batch_line("b")]))

    assert (ids(output), errors, refusals) == (["a", "b"], [], [])


async def test_lines_of_many_prompts_do_not_overrun_the_queue(sqlite):
    lines = [batch_line(f"r{number}", 1, prompt=["a"] * 6, n=2) for number in range(5)]
    options = {"model": {**INSTANT, "slots": 1}, "live": {"limits": {"queue_requests": 24}}}
    async with file_api(sqlite, STEADY, **options) as api:
        requests = watch(api)
        _, output, _ = await api.finish(await api.start(lines))

    assert (ids(output), len(requests)) == (ids(lines), 60)


async def test_results_are_bounded_in_size(sqlite):
    lines = [batch_line("a", 1), *(batch_line(name, 90_000) for name in "bc")]
    async with file_api(sqlite, STEADY, model=ONE_SLOT, jobs={"batch_output_bytes": 100}) as api:
        _, output, errors = await api.finish(await api.start(lines))

    assert (ids(output), ids(errors)) == (["a"], ["b", "c"])
    assert "jobs.batch_output_bytes" in errors[0]["error"]["message"]


async def test_a_line_may_use_only_its_keys_models(sqlite):
    options = {"more_models": [{"model": "other"}], "live": {"shares": {"anonymous": {"models": ["other"]}}}}
    async with file_api(sqlite, STEADY, **options) as api:
        lines = [batch_line(name, 1, model=name) for name in ("sim", "other")]
        _, output, [error] = await api.finish(await api.start(lines))

    assert (ids(output), error["response"]["status_code"]) == (["other"], 404)
