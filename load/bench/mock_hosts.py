"""Hosts of one GPU for a real controller. Each order takes them one heartbeat."""

import pickle
from collections.abc import Callable, Container
from contextlib import AbstractContextManager
from typing import Any

from msgspec.structs import replace

from serve_app.controller.controller import Controller
from serve_app.controller.nodes import NodeResources
from serve_app.controller.release import Build, Release
from serve_app.controller.rollout import Deployed, GatewayCounts
from serve_app.policy.pool import State
from serve_app.protocol.hosts import HostHeartbeat, Place, WorkerRecord
from serve_app.sizing.footprint import footprint

_ENDS_IN: dict[State, State] = {"starting": "awake", "waking": "awake", "sleeping": "asleep"}
_GPUS_A_NODE = 4


class MockHosts:
    def __init__(self, config: dict[str, Any], gpus: int) -> None:
        self._release = Release(config)
        build = Build.of(self._release, self._release.settings.models, {}, None, 1)
        (group,) = build.environments
        places = (Place(id=str(n), group=group, node=str(n // _GPUS_A_NODE)) for n in range(gpus))
        self._workers: dict[Place, dict[str, WorkerRecord]] = {place: {} for place in places}
        self._obeyed, self._known = dict.fromkeys(self._workers, 0), set[Place]()
        self.controller = Controller(footprint)
        self.controller.post_build(build)

    def restart_controller(self) -> Controller:
        rollout, self.controller = self.controller.rollout, Controller(footprint)
        self.controller.recover(rollout.history, rollout.working)
        self._known.clear()
        return self.controller

    def beat(self, busy: Container[str], timed: Callable[[], AbstractContextManager[None]]) -> None:
        node = NodeResources({"GPU": _GPUS_A_NODE}, {})
        with timed():
            self.controller.nodes.observe({it.node: node for it in self._workers}, self._workers, "never")
            self.controller.rollout.observe(Deployed(self._release, GatewayCounts(current=1)))
        for place, workers in self._workers.items():
            before = workers.copy()
            for id, each in before.items():
                if each.state == "stopping":
                    del workers[id]
                elif each.state in (*_ENDS_IN, "draining") or each.model in busy:
                    state = "draining" if each.state == "draining" else "running"
                    status = replace(
                        each.status, state=state, prefix_hit_tokens=each.status.prefix_hit_tokens + 1
                    )
                    workers[id] = replace(each, state=_ENDS_IN.get(each.state, each.state), status=status)
            changed = [it for it in workers.values() if it is not before[it.id] or place not in self._known]
            obeyed, ids = self._obeyed[place], list(workers)
            message = pickle.dumps(
                HostHeartbeat(place=place, obeyed=obeyed, worker_ids=ids, changed=changed, free_bytes=2**40)
            )
            with timed():
                message = pickle.dumps(self.controller.post_host(pickle.loads(message)))
            self._known.add(place)
            for order in pickle.loads(message).orders:
                workers[order.worker.id], self._obeyed[place] = order.worker, order.number
