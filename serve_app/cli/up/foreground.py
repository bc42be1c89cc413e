"""The life of `forebay up`: start, announce, follow the log, drain."""

import itertools
import json
import os
import shlex
import signal
import ssl
import time
import urllib.request
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any

from msgspec.structs import replace

from serve_app.cli.up.gpus import given_gpus, gpu_bytes
from serve_app.cli.up.preflight import check_access, check_machine, prepare
from serve_app.cluster.launch.flags import FLAGS_VARIABLE, Flags
from serve_app.cluster.launch.local_cluster import LocalCluster, local_cluster
from serve_app.config.file import ConfigFile, read_config
from serve_app.core.errors import ConfigError, StartFailed
from serve_app.models.versions import recognised

_POLL_S = 0.2
_FAILURE_EVERY_POLLS = 5  # asking Serve takes CPU from the replicas that are starting
_PROGRESS_EVERY_S = 15
_DRAIN_TIMEOUT_S = 600
_OUTPUTS = (1, 2)
_EXAMPLES: dict[str, tuple[str, dict[str, Any]]] = {
    "generate": ("completions", {"prompt": "A forebay is", "max_tokens": 32, "stream": True}),
    "embed": ("embeddings", {"input": "A forebay"}),
    "rerank": ("rerank", {"query": "A forebay", "documents": ["A pool", "A cat"]}),
}


class Terminal:
    """What reaches the server from its terminal or its supervisor, and what it says back.

    Signals are only counted, so that none breaks into a call to Ray.
    """

    def __init__(self) -> None:
        self.stops = self.reloads = 0
        self._screens = list(filter(os.isatty, _OUTPUTS))
        self._output_closed = False
        self.listen()

    @property
    def wants_stop(self) -> bool:
        # A terminal that closes sends SIGHUP, like a reload. Unlike a reload, it stops being a terminal.
        return bool(self.stops) or self._output_closed or not all(map(os.isatty, self._screens))

    def listen(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, self._count)

    def say(self, text: str, end: str = "\n") -> None:
        try:
            print(text, end=end, flush=True)
        except OSError:
            self._output_closed = True
            # Python would fail again when it flushes at exit, and change the exit status.
            with suppress(OSError):
                os.dup2(os.open(os.devnull, os.O_WRONLY), 1)

    def _count(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGHUP:
            self.reloads += 1
        else:
            self.stops += 1


def serve_in_foreground(
    config: ConfigFile,
    path: Path | None,
    http_options: dict[str, Any],
    title: str | None = None,
    *,
    allow_anonymous: bool = False,
    gpus: int | None = None,
) -> None:
    """`title` takes the place of a command line that holds a secret."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's own handler would wait for the downloads

    flags = Flags(str(Path.home()), allow_anonymous, given_gpus(config, gpus), gpu_bytes())
    os.environ[FLAGS_VARIABLE] = flags.encode()  # for a gateway that is sent a config
    config = flags.given_to(config)
    keys = check_access(config, http_options["host"])
    resources = prepare(config, http_options, gpus)
    terminal, url = Terminal(), _url(config, http_options)
    terminal.say("Starting Ray")
    with local_cluster(http_options, resources, title=title, after_init=terminal.listen) as cluster:
        cluster.apply(config)
        cluster.wait_for_proxies()
        terminal.say(f"Loading and warming up. Ray's logs are in {cluster.log_folder}")
        if not _wait_until_ready(cluster, url, terminal):
            return
        terminal.say(_announcement(config, url, needs_key=keys.sources.required))
        while not terminal.wants_stop:
            if terminal.reloads:
                terminal.reloads = 0
                _reload(cluster, path, terminal, http_options["host"], flags, gpus)
            terminal.say(cluster.new_log_text(), end="")
            time.sleep(_POLL_S)
        _drain(cluster, terminal)


def _wait_until_ready(cluster: LocalCluster, url: str, terminal: Terminal) -> bool:
    started_s = told_s = time.monotonic()
    polls = itertools.count()
    while not terminal.wants_stop:
        if _healthy(url):
            terminal.say(cluster.new_log_text(), end="")
            return True
        if next(polls) % _FAILURE_EVERY_POLLS == 0 and (failure := cluster.failure()):
            raise StartFailed(failure)
        if (now_s := time.monotonic()) - told_s > _PROGRESS_EVERY_S:
            told_s = now_s
            terminal.say(cluster.new_log_text(), end="")
            terminal.say(
                f"Still starting, {now_s - started_s:.0f} s so far. Waiting for {cluster.waiting_for()}"
            )
        time.sleep(_POLL_S)
    return False


def _reload(
    cluster: LocalCluster,
    path: Path | None,
    terminal: Terminal,
    host: str,
    flags: Flags,
    gpus: int | None,
) -> None:
    if path is None:
        terminal.say("There is no config file to read again.")
        return
    try:
        config = read_config(path)
        config = replace(flags, on_gpus=given_gpus(config, gpus)).given_to(config)
        check_access(config, host)
        check_machine(config, gpus)
        cluster.apply(config)
    except (ConfigError, StartFailed) as error:
        if not cluster.report_refusal(cause := f"Keeping the last config. {error}"):
            terminal.say(cause)
    else:
        terminal.say(f"Applying {path}")


def _drain(cluster: LocalCluster, terminal: Terminal) -> None:
    # Under make or timeout, one signal can arrive twice.
    time.sleep(_POLL_S)
    stops, deadline_s, told = terminal.stops, time.monotonic() + _DRAIN_TIMEOUT_S, False
    while (open_requests := cluster.stop_admitting()) != 0 and time.monotonic() < deadline_s:
        if terminal.stops > stops:
            return
        if open_requests and not told:
            told = True
            terminal.say(f"Finishing {open_requests} requests. Press Ctrl-C again to stop now.")
        time.sleep(_POLL_S)
    cluster.stop_gateways()
    terminal.say("Stopped.")


def _url(config: ConfigFile, options: dict[str, Any]) -> str:
    # A socket on `::` takes IPv4 too, and a container often has no ::1.
    host = "127.0.0.1" if options["host"] in ("0.0.0.0", "::") else options["host"]
    scheme = "https" if options.get("ssl_keyfile") else "http"
    prefix = (config.application.get("route_prefix") or "").rstrip("/")
    return f"{scheme}://{f'[{host}]' if ':' in host else host}:{options['port']}{prefix}"


def _healthy(url: str) -> bool:
    # The certificate need not name this address, and a proxy must not get the request.
    unverified = urllib.request.HTTPSHandler(context=ssl._create_unverified_context())
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), unverified)
    try:
        with opener.open(f"{url}/health", timeout=2):
            return True
    except OSError:
        return False


def _announcement(config: ConfigFile, url: str, *, needs_key: bool) -> str:
    if (model := recognised(config.settings.models[0])).task == "transcribe":
        route, body = "audio/transcriptions", f"-F {shlex.quote(f'model={model.name}')} -F file=@speech.mp3"
    else:
        route, fields = _EXAMPLES[model.task]
        body = f"-d {shlex.quote(json.dumps({'model': model.name, **fields}))}"
    key = ' -H "Authorization: Bearer $YOUR_KEY"' if needs_key else ""
    return (
        f"\nForebay is ready at {url}\n\n"
        f"  curl -N {url}/v1/{route}{key} {body}\n\n"
        f"Charts and a playground: {url}/ui\nPress Ctrl-C to stop."
    )
