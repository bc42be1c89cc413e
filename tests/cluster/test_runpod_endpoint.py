"""RunPod's own client against a real server."""

from contextlib import suppress

import httpx
import pytest
import runpod

from tests.support.jobs import job_input, outcome, text_of
from tests.support.real_models import SMOL
from tests.support.redis_server import RedisServer
from tests.support.server import forebay_up, gateway_of, load_config, wait_for

TOKENS = 150
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def endpoint_at(server, name, monkeypatch, key="a-secret"):
    monkeypatch.setattr(runpod, "endpoint_url_base", f"{server.url}/v2")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    return runpod.Endpoint(name, api_key=key)


class TestWithARealModel:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls):
        config = load_config("cpu.yaml")
        config["applications"][0]["args"]["models"][0] |= {"slots": 1, "transformers": {"threads": 1}}
        with forebay_up(config, env={"FOREBAY_API_KEYS": "alice:a-secret"}) as server:
            yield server

    def test_run_sync_answers_a_chat(self, server, monkeypatch):
        output = endpoint_at(server, SMOL, monkeypatch).run_sync({**job_input(12), "messages": QUESTION})

        assert "Paris" in text_of(output)

    def test_run_streams_what_run_sync_returns(self, server, monkeypatch):
        endpoint = endpoint_at(server, "abc123", monkeypatch)
        job = endpoint.run(job_input(12, prompt="1, 2, 3,", batch_size=4))

        streamed = list(job.stream())

        assert job.status() == "COMPLETED"
        assert job.output() == streamed
        assert text_of(streamed).startswith(" 4, 5")
        assert outcome(streamed) == outcome(endpoint.run_sync(job_input(12, prompt="1, 2, 3,")))

    def test_health_purge_and_cancel(self, server, monkeypatch):
        endpoint = endpoint_at(server, "busy", monkeypatch)
        running = endpoint.run(job_input(4000, ignore_eos=True))
        wait_for(lambda: running.status() == "IN_PROGRESS")
        waiting = [endpoint.run(job_input()) for _ in range(3)]

        assert [job.status() for job in waiting] == ["IN_QUEUE"] * 3
        assert endpoint.health()["jobs"] == {
            "completed": 0,
            "failed": 0,
            "inProgress": 1,
            "inQueue": 3,
            "retried": 0,
        }
        wait_for(lambda: endpoint.health()["workers"] == {"idle": 0, "running": 1})
        assert endpoint.purge_queue() == {"removed": 3, "status": "completed"}
        assert running.cancel() == {"id": running.job_id, "status": "CANCELLED"}
        assert running.status() == "CANCELLED"
        wait_for(lambda: endpoint.health()["workers"] == {"idle": 1, "running": 0})

    def test_a_wrong_key_is_refused(self, server, monkeypatch):
        with pytest.raises(RuntimeError, match="401"):
            endpoint_at(server, "abc123", monkeypatch, key="wrong").health()


def test_fifty_jobs_complete_after_the_whole_server_is_killed(tmp_path):
    config = load_config("sim.yaml")
    gateway_of(config)["user_config"]["scaling"]["sim"]["max_replicas"] = 1
    env = {"FOREBAY_STATE_DIR": str(tmp_path)}
    with forebay_up(config, env=env) as server:
        ids = [submit(server, number) for number in range(50)]
        taken = wait_for(lambda: take(server, ids[20]))
        assert server.http.get("/v2/e/health").json()["jobs"]["completed"] < 50
        server.kill()

    with forebay_up(config, env=env) as server:
        check_all_complete(server, ids, ids[20], taken)


def test_a_backlog_in_redis_scales_the_fleet_and_outlives_a_gateway(tmp_path):
    config = load_config("sim.yaml")
    config["applications"][0]["args"]["jobs"] = {"store": "redis"}
    gateway_of(config)["num_replicas"] = 2
    with RedisServer(tmp_path) as redis, forebay_up(config, env={"FOREBAY_REDIS_URL": redis.url}) as server:
        ids = [submit(server, number, TOKENS * 3) for number in range(50)]
        taken = wait_for(lambda: take(server, ids[0]))
        wait_for(lambda: server.status()["models"][0]["target_replicas"] > 1)
        gateways = [each for each in server.processes() if "Gateway" in " ".join(each.cmdline())]
        assert len(gateways) == 2
        assert server.http.get("/v2/e/health").json()["jobs"]["completed"] < 50
        for gateway in gateways:
            gateway.kill()

        check_all_complete(server, ids, ids[0], taken, TOKENS * 3)


def submit(server, number, tokens=TOKENS):
    job = job_input(tokens, prompt=f"Job {number}", batch_size=5)
    return server.http.post("/v2/e/run", json={"input": job}).raise_for_status().json()["id"]


def take(server, job_id):
    return [chunk["output"] for chunk in server.http.get(f"/v2/e/stream/{job_id}").json()["stream"]]


def check_all_complete(server, ids, watched_id, taken, tokens=TOKENS):
    def completed():
        with suppress(httpx.HTTPError):
            return server.http.get("/v2/e/health", timeout=5).raise_for_status().json()["jobs"]["completed"]

    wait_for(lambda: completed() == len(ids), 300)
    outputs = {job_id: server.http.get(f"/v2/e/status/{job_id}").json()["output"] for job_id in ids}
    body = {"prompt": [f"Job {number}" for number in range(len(ids))], "max_tokens": tokens, "temperature": 0}
    undisturbed = server.http.post("/v1/completions", json={"model": "sim", **body}).json()["choices"]

    assert [text_of(outputs[job_id]) for job_id in ids] == [choice["text"] for choice in undisturbed]
    assert {output[-1][-1]["usage"]["output"] for output in outputs.values()} == {tokens}
    assert taken + take(server, watched_id) == outputs[watched_id]
