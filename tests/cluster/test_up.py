"""`forebay up` and `forebay check`, as a user types them."""

import secrets
import socket
import ssl
import subprocess
import sys
from subprocess import PIPE

import psutil
import pytest
import trustme
import yaml

from serve_app.cluster.launch.ports import reserve_port
from tests.support.programs import ROOT
from tests.support.server import Client, forebay_up, gateway_of, load_config, wait_for


def forebay(*arguments):
    command = [sys.executable, "-m", "serve_app", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)


def failure_of(*arguments):
    result = forebay("up", "--port", reserve_port(), *arguments)
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    assert result.stderr.count("forebay: ") == 1
    return result.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--model", "no such/model"], "no such model"),
        (["configs/none.yaml"], "Cannot read configs/none.yaml"),
        ([], "either a config file or --model"),
        (["configs/sim.yaml", "--ssl-keyfile", "key.pem"], "needs both"),
    ],
)
def test_a_failed_start_gives_one_clear_message(arguments, cause):
    assert cause in failure_of(*arguments)


def test_a_gpu_config_needs_a_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "needs an NVIDIA GPU, and " in failure_of("configs/t4.yaml")


def test_a_taken_port_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Address already in use" in failure_of("configs/sim.yaml", "--port", taken.getsockname()[1])


def test_a_port_that_is_taken_while_ray_starts_is_named():
    port = reserve_port()
    command = [sys.executable, "-m", "serve_app", "up", "configs/sim.yaml", "--port", str(port)]
    with subprocess.Popen(command, cwd=ROOT, stdout=PIPE, stderr=PIPE, text=True) as up:
        try:
            assert up.stdout.readline() == "Starting Ray\n"
            with socket.create_server(("127.0.0.1", port)):
                _, message = up.communicate(timeout=300)
        finally:
            up.terminate()
    assert up.returncode == 1
    assert f"forebay: Ray Serve could not start on 127.0.0.1 port {port}" in message
    assert "Address already in use" in message
    assert "Traceback" not in message


def test_a_replica_that_cannot_load_ends_the_start(tmp_path):
    from huggingface_hub import hf_hub_download

    for name in ("config.json", "tokenizer.json"):
        (tmp_path / name).symlink_to(hf_hub_download("openai-community/gpt2", name))
    assert f"Cannot load '{tmp_path}'" in failure_of("--model", tmp_path)


def test_check_names_a_misspelt_key_of_rays_own(tmp_path):
    (tmp_path / "c.yaml").write_text(
        yaml.safe_dump(load_config("sim.yaml")).replace("num_replicas", "num_replica")
    )
    result = forebay("check", tmp_path / "c.yaml")
    assert result.returncode == 1
    assert "deployments[0].num_replica: unknown key. Did you mean 'num_replicas'?" in result.stderr


def test_check_names_what_it_skipped():
    result = forebay("check", "configs/t4.yaml")
    assert result.returncode == 0
    assert "vLLM is not installed" in result.stdout


def test_https_with_keys_and_two_models_outlasts_a_mistyped_config(tmp_path):
    authority, key, certificate = trustme.CA(), tmp_path / "key.pem", tmp_path / "cert.pem"
    issued = authority.issue_cert("127.0.0.1")
    issued.private_key_pem.write_to_path(key)
    issued.cert_chain_pems[0].write_to_path(certificate)
    authority.configure_trust(trust := ssl.create_default_context())
    config = load_config("sim.yaml")
    config["applications"][0]["args"]["models"].append(
        {"model": "vectors", "engine": "simulated", "task": "embed"}
    )

    flags = ["--ssl-keyfile", key, "--ssl-certfile", certificate]
    with forebay_up(config, *flags, env={"FOREBAY_API_KEYS": "ann:secret-of-ann"}) as server:
        assert Client(server.url, verify=trust).http.get("/status").status_code == 401
        ann = Client(server.url, verify=trust, headers={"Authorization": "Bearer secret-of-ann"})
        assert ann.http.post("/v1/completions", json={"prompt": "a"}).json()["model"] == "sim"
        assert ann.http.post("/v1/embeddings", json={"input": "a"}).json()["model"] == "vectors"
        assert "secret-of-ann" not in server.output()

        gateway_of(config)["num_replicas"] = "two"
        server.apply(config)
        wait_for(lambda: "Keeping the last config" in server.output())
        assert "num_replicas" in server.output()
        assert ann.http.post("/v1/completions", json={"prompt": "a"}).status_code == 200


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has Ray's HAProxy")
def test_any_ipv6_address_takes_both_families_and_nothing_listens_beside_haproxy():
    env = {"FOREBAY_API_KEYS": f"ann:{(key := secrets.token_hex(16))}", "FOREBAY_DISABLE_SPEED_HOOKS": "all"}
    with forebay_up(load_config("sim.yaml"), "--host", "::", env=env) as server:
        for url in (server.url, server.url.replace("127.0.0.1", "[::1]")):
            ann = Client(url, headers={"Authorization": f"Bearer {key}"})
            assert ann.http.post("/v1/completions", json={"prompt": "a", "stream": True}).status_code == 200
        status = ann.status()
        listening = [each.laddr for each in psutil.Process(status["gateway_pids"][0]).net_connections()]
        assert {each.ip for each in listening if 30000 <= each.port < 31000} == {"127.0.0.1"}
        assert {"direct_ingress", "gateway_sockets"} <= {hook["name"] for hook in status["lost_hooks"]}
