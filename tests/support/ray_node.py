"""`ray start --block` on loopback, and on a machine that other suites keep busy.

A head is started by the real command. That joins a cluster only with multi-node support on, and Ray then
looks for this machine's outside address and listens there. So a worker node is started as Ray's own
`cluster_utils` starts one.
"""

import argparse
import ctypes
import json
import os
import signal
import sys
from contextlib import suppress

from serve_app.cluster.hooks.ray_start import allow_slow_agents

RAY_START = [sys.executable, "-P", __file__]
PR_SET_CHILD_SUBREAPER = 36


def join():
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    parser = argparse.ArgumentParser()
    parser.add_argument("--address", dest="gcs_address")
    parser.add_argument("--resources", type=json.loads)
    parser.add_argument("--block", action="store_true")
    for name in ("num-cpus", "num-gpus", "object-store-memory", "dashboard-agent-listen-port"):
        parser.add_argument(f"--{name}", type=int)
    for name in ("min-worker-port", "max-worker-port"):
        parser.add_argument(f"--{name}", type=int, default=0)
    options = vars(parser.parse_args())
    del options["block"]
    parameters = RayParams(
        node_ip_address="127.0.0.1", node_manager_port=0, include_log_monitor=False, **options
    )
    # A raylet can exit before it has collected its last worker, and the machine's init can take seconds to.
    assert ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0
    node = Node(parameters, head=False)
    print(f"Ray runtime started on node {node.node_id}.", flush=True)
    with suppress(ChildProcessError):
        while True:
            os.wait()
    signal.pause()


if __name__ == "__main__":
    allow_slow_agents()
    if "--head" in sys.argv:
        from ray.scripts.scripts import start

        start()
    else:
        join()
