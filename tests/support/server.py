"""A real `forebay up`, in its own process."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import yaml
from huggingface_hub.constants import HF_HUB_CACHE
from prometheus_client.parser import text_string_to_metric_families

from serve_app.cluster.launch.ports import reserve_port
from tests.support.programs import ROOT


def wait_for(condition, timeout_s=240):
    """Wait for a condition. The time-out only keeps a broken test from hanging."""
    deadline = (asked_s := time.monotonic()) + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still not true after {timeout_s} s"
        # Asking a server ten times a second would take a tenth of a core from what is waited for.
        time.sleep(min(max(40 * (time.monotonic() - asked_s), 0.1), 0.5))
        asked_s = time.monotonic()
    return value


def load_config(name):
    return yaml.safe_load((ROOT / "configs" / name).read_text())


def gateway_of(config):
    return config["applications"][0]["deployments"][0]


def gone(process):
    """Whether a process, or a pid, has ended. A zombie has: a container may never collect it."""
    try:
        process = psutil.Process(process) if isinstance(process, int) else process
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def named(name, processes):
    """The first with this in its name. Ray's short-lived processes may end while they are looked at."""
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if not gone(process) and name in process.name():
                return process
    return None


def kill_tree(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    wait_for(lambda: all(map(gone, processes)))


def users_environment(home):
    """What a user's shell has: a home whose model cache is in the usual place, and no variable for either."""
    if not (cache := home / ".cache/huggingface/hub").exists():
        cache.parent.mkdir(parents=True, exist_ok=True)
        Path(HF_HUB_CACHE).mkdir(parents=True, exist_ok=True)
        cache.symlink_to(HF_HUB_CACHE)
    unset = ("HF_HOME", "HF_HUB_CACHE", "XDG_CACHE_HOME", "FOREBAY_STATE_DIR")
    return {name: value for name, value in os.environ.items() if name not in unset} | {"HOME": str(home)}


class Client:
    """What an operator sees of a running Forebay."""

    def __init__(self, url, **options):
        self.url = url
        self.http = httpx.Client(
            base_url=url,
            timeout=300,
            trust_env=False,
            limits=httpx.Limits(max_keepalive_connections=0),
            **options,
        )

    def healthy(self):
        with suppress(httpx.TransportError):
            return self.http.get("/health").status_code == 200
        return False

    def status(self):
        return self.http.get("/status").raise_for_status().json()

    def replicas(self, state="running", model=0):
        return [each for each in self.status()["models"][model]["replicas"] if each["state"] == state]

    def metric(self, name, **labels):
        """The sum of the samples with these labels."""
        families = text_string_to_metric_families(self.http.get("/metrics").raise_for_status().text)
        samples = (sample for family in families for sample in family.samples)
        return sum(
            each.value for each in samples if each.name == name and labels.items() <= each.labels.items()
        )


class Server(Client):
    def __init__(self, url, process, config_path, log_path):
        super().__init__(url)
        self.process, self._config_path, self._log_path = process, config_path, log_path

    def output(self):
        return self._log_path.read_text()

    def processes(self):
        with suppress(psutil.NoSuchProcess):
            root = psutil.Process(self.process.pid)
            return [root, *root.children(recursive=True)]
        return []

    def apply(self, config):
        self._config_path.write_text(yaml.safe_dump(config))
        self.process.send_signal(signal.SIGHUP)

    def kill(self):
        kill_tree(self.processes())
        self.process.wait()


@contextmanager
def forebay_up(
    config, *flags, env=None, command=(sys.executable, "-m", "serve_app"), home=None, verb="up", **options
):
    """`config` is a path, a document, or None when the flags name a model. By default the home is new."""
    with tempfile.TemporaryDirectory() as name:
        folder, port = Path(name), reserve_port()
        if isinstance(config, dict):
            (folder / "config.yaml").write_text(yaml.safe_dump(config))
            config = folder / "config.yaml"
        with (folder / "log").open("w") as log:
            process = subprocess.Popen(
                [*command, verb, *([config] if config else []), *flags, "--port", str(port)],
                env=users_environment(home or folder) | (env or {}),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                **{"cwd": ROOT, **options},
            )
        scheme = "https" if "--ssl-keyfile" in flags else "http"
        server = Server(f"{scheme}://127.0.0.1:{port}", process, folder / "config.yaml", folder / "log")
        try:
            wait_for(lambda: "Forebay is ready" in server.output() or process.poll() is not None, 900)
            assert process.poll() is None, server.output()
            yield server
        finally:
            print(server.output())
            server.kill()
