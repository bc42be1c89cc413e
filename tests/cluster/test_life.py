"""However `forebay up` ends, it drains if it can and leaves nothing behind."""

import csv
import os
import pty
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from serve_app.cluster.launch.ports import reserve_port
from serve_app.core.hooks import disabled_speed_hooks
from tests.support.backlog import check_all_complete, submit, take
from tests.support.programs import ROOT
from tests.support.server import (
    Client,
    forebay_up,
    gateway_of,
    gone,
    kill_tree,
    load_config,
    named,
    users_environment,
    wait_for,
)
from tests.support.streams import finish, start_streams

JOB_TOKENS = 100_000  # over half an hour, so no test can pass by waiting for it
SLOW_AGENTS = """
import sys, time
if any(each.endswith(("/dashboard/agent.py", "/agent/main.py")) for each in sys.orig_argv):
    time.sleep(16)
"""


def one_replica():
    config = load_config("sim-fixed.yaml")
    gateway_of(config)["user_config"]["scaling"]["sim"] = {"min_replicas": 1}
    return config


@contextmanager
def leaving_nothing(pid):
    """Within 30 s of the block's end, the command's processes and its private folder have gone."""
    root = psutil.Process(pid)
    processes = [root, *root.children(recursive=True)]
    (log,) = (each.path for each in root.open_files() if each.path.startswith("/tmp/forebay-"))
    assert named("haproxy", processes)
    try:
        yield
        wait_for(lambda: all(map(gone, processes)), 30)
    finally:
        kill_tree(processes)
    assert not Path(log).parent.exists()


class TestAfterAKillOfTheWholeServer:
    @pytest.fixture(scope="class")
    @classmethod
    def restarted(cls, tmp_path_factory):
        config, env = load_config("sim.yaml"), {"FOREBAY_STATE_DIR": str(tmp_path_factory.mktemp("state"))}
        gateway_of(config)["user_config"]["scaling"]["sim"]["max_replicas"] = 1
        with forebay_up(config, env=env) as server:
            ids = [submit(server, number) for number in range(50)]
            taken = wait_for(lambda: take(server, ids[20]))
            assert server.http.get("/v2/e/health").json()["jobs"]["completed"] < 50
            server.kill()
        with forebay_up(config, env=env, process_group=0) as server:
            yield server, ids, taken

    def test_fifty_jobs_complete(self, restarted):
        server, ids, taken = restarted

        check_all_complete(server, ids, ids[20], taken)

    def test_sigterm_to_the_group_drains(self, restarted):
        server, _, _ = restarted
        with leaving_nothing(server.process.pid):
            streams = start_streams(server, 4, max_tokens=200)
            os.killpg(server.process.pid, signal.SIGTERM)

            assert [usage["completion_tokens"] for _, usage in finish(streams)] == [200] * 4
            assert server.process.wait(60) == 0


def test_a_closed_terminal_drains_and_a_plain_sighup_does_not(tmp_path):
    port, (keyboard, terminal), screen = reserve_port(), pty.openpty(), bytearray()
    command = ["setsid", "--ctty", sys.executable, "-m", "serve_app", "serve", "sim", "--engine", "simulated"]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    up = subprocess.Popen([*command, f"--port={port}"], cwd=ROOT, env=users_environment(tmp_path), **streams)
    os.close(terminal)
    os.set_blocking(keyboard, False)

    def shows(text):
        with suppress(BlockingIOError):
            screen.extend(os.read(keyboard, 65536))
        return text in screen

    try:
        wait_for(lambda: shows(b"Forebay is ready"), 300)
        with leaving_nothing(up.pid):
            up.send_signal(signal.SIGHUP)
            wait_for(lambda: shows(b"no config file to read again"))
            streams = start_streams(Client(f"http://127.0.0.1:{port}"), 4, max_tokens=200)
            os.close(keyboard)

            assert [usage["completion_tokens"] for _, usage in finish(streams)] == [200] * 4
            assert up.wait(60) == 0
    finally:
        up.kill()


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.fixture(scope="module")
def interrupted(home):
    """Its start also shows that Ray waits for agents that are slow, as on a busy machine."""
    job = {"prompt": "a", "stream": True, "sampling_params": {"max_tokens": JOB_TOKENS}}
    (home / "sitecustomize.py").write_text(SLOW_AGENTS)
    with forebay_up(one_replica(), home=home, env={"PYTHONPATH": str(home)}, process_group=0) as server:
        job_id = server.http.post("/v2/e/run", json={"input": job}).json()["id"]
        wait_for(lambda: server.http.get(f"/v2/e/stream/{job_id}").json()["stream"])
        with leaving_nothing(server.process.pid):
            os.killpg(server.process.pid, signal.SIGINT)
            return job_id, server.process.wait(60)


@pytest.fixture(scope="module")
def server(home, interrupted):
    config = one_replica()
    gateway_of(config)["user_config"]["limits"] = {"body_timeout_s": 3}
    limits = {"FOREBAY_MAX_CONNECTIONS": "100", "FOREBAY_HEADER_TIMEOUT_S": "3"}
    with forebay_up(config, home=home, env=limits) as server:
        yield server


def test_ctrl_c_hands_a_running_job_back_and_the_next_start_resumes_it(home, interrupted, server):
    job_id, exit_status = interrupted

    assert exit_status == 0
    assert (home / ".local/state/forebay/jobs.db").exists()
    wait_for(lambda: server.status()["models"][0]["running"] == 1)
    assert server.http.get(f"/v2/e/status/{job_id}").json()["status"] == "IN_PROGRESS"


def test_silent_and_half_sent_connections_beyond_the_cap_go_and_others_are_served(server):
    address = ("127.0.0.1", server.http.base_url.port)
    head = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n"
    streams = start_streams(server, 2, max_tokens=400)
    with ExitStack() as stack:
        clients = [stack.enter_context(socket.create_connection(address, 60)) for _ in range(150)]
        trickling, half_a_body, *silent = clients
        half_a_body.sendall(head + b'Content-Length: 100\r\n\r\n{"prompt"')
        trickle = threading.Thread(target=send_slowly, args=(trickling, head + b"X: " + b"x" * 1000))
        trickle.start()

        assert server.http.post("/v1/completions", json={"prompt": "a"}).status_code == 200
        assert half_a_body.recv(100).startswith(b"HTTP/1.1 408")
        assert {client.recv(100) for client in silent} == {b""}
        trickle.join(60)
        assert not trickle.is_alive()
    finish(streams)


@pytest.mark.parametrize("pause_s", [0, 0.2], ids=["in one packet", "the body after its headers"])
def test_a_client_that_hangs_up_before_its_reply_cancels_its_work(server, pause_s):
    def running():
        return server.status()["models"][0]["running"]

    body = b'{"prompt": "a", "max_tokens": %d, "ignore_eos": true}' % JOB_TOKENS
    head = b"POST /v1/completions HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: %d\r\n\r\n" % len(body)
    wait_for(lambda: running() == 1)  # the resumed job
    with socket.create_connection(("127.0.0.1", server.http.base_url.port)) as client:
        for part in (head, body) if pause_s else (head + body,):
            client.sendall(part)
            time.sleep(pause_s)
        wait_for(lambda: running() == 2)

    wait_for(lambda: running() == 1, 60)


def test_haproxy_sends_most_streams_through_the_gateways_unix_socket(server):
    haproxy = named("haproxy", psutil.Process(server.process.pid).children(recursive=True))
    folder = next(Path(word).parent for word in haproxy.cmdline() if word.endswith("haproxy.cfg"))
    streams = start_streams(server, 8, max_tokens=100)
    with socket.socket(socket.AF_UNIX) as admin:
        admin.connect(str(folder / "admin.sock"))
        admin.sendall(b"show stat\n")
        rows = list(csv.DictReader(admin.makefile()))
    finish(streams)

    expected = [] if "gateway_sockets" in disabled_speed_hooks() else [True]
    assert [int(row["smax"]) >= 7 for row in rows if row["svname"].endswith("-socket")] == expected


def test_sigkill_leaves_nothing(server):
    """It comes last, as it ends the shared server."""
    with leaving_nothing(server.process.pid):
        server.process.kill()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", server.http.base_url.port))


def send_slowly(client, data):
    pause = threading.Event()
    with suppress(OSError):
        for byte in data:
            client.sendall(bytes([byte]))
            pause.wait(0.2)
