"""A model whose replicas each span two nodes of a real Ray cluster on this machine."""

import json
from contextlib import suppress

import httpx
import psutil

from serve_app.config.file import document_of
from tests.support.server import gone, wait_for


def deploy(cluster, model, replicas):
    bounds = {"min_replicas": replicas, "max_replicas": replicas}
    config = document_of(model | {"name": "m", "nodes_per_replica": 2}, {"scaling": {"m": bounds}}, {})
    # The nodes share one port, and a stream through a node's own proxy would be lost with that node.
    cluster.deploy(config | {"proxy_location": "HeadOnly"})


def running(cluster):
    with suppress(httpx.HTTPError):
        return cluster.replicas()
    return []


def complete(cluster, tokens, midway=lambda: None):
    """The greedy text. `midway` is called once some of it has come."""
    body = {"model": "m", "prompt": "A forebay is", "max_tokens": tokens, "temperature": 0}
    pieces = []
    with cluster.http.stream(
        "POST", "/v1/completions", json=body | {"stream": True, "ignore_eos": True}
    ) as reply:
        for line in reply.raise_for_status().iter_lines():
            if line.startswith("data: {"):
                pieces.append(json.loads(line[6:])["choices"][0]["text"])
                if len(pieces) == 3:
                    midway()
    return "".join(pieces)


def engine_processes(node):
    """Those that a host or a follower has started on the node."""
    found = []
    for process in node.children(recursive=True):
        with suppress(psutil.Error):
            if "serve_app.host.fork_server" in process.cmdline():
                found += [process, *process.children(recursive=True)]
    return found


def nodes_of(cluster, replica, nodes):
    """Its leader's node and its follower's, of `nodes`, which is by id."""
    # A new host is listed at the controller's next tick, which its first replica can outrun.
    (host,) = wait_for(lambda: [each for each in cluster.status()["hosts"] if each["id"] == replica["host"]])
    return [nodes[id] for id in (host["node"], *host["other_nodes"])]


def lose_node_midway(cluster, nodes, rank, tokens):
    """Kills one node of the replica that runs a stream. Returns the text, once the other node is clean."""
    survivors = []

    def lose():
        (busy,) = wait_for(lambda: [each for each in running(cluster) if each["running"]], 30)
        pair = nodes_of(cluster, busy, nodes)
        survivors.extend(engine_processes(pair[1 - rank]))
        cluster.lose(pair[rank])

    text = complete(cluster, tokens, lose)
    assert survivors
    wait_for(lambda: all(map(gone, survivors)), 60)
    return text


def join(cluster, *flags):
    """Returns the node by its id."""
    node = cluster.start_node(*flags)
    return {cluster.id_of(node): node}
