"""A real controller on a cluster that is only acted out: hosts come when asked for, and obey at once."""

import itertools

from msgspec.structs import replace

from serve_app.controller.controller import Controller
from serve_app.controller.nodes import NodeResources
from serve_app.controller.release import Build, Release
from serve_app.controller.rollout import Deployed, GatewayCounts
from serve_app.protocol.heartbeats import POST_EVERY_S
from serve_app.protocol.hosts import Group, HostHeartbeat, Place, StartFailure, WorkerRecord
from serve_app.sizing.footprint import footprint

SETTLED = GatewayCounts(current=1)
_ENDS_IN = {"waking": "awake", "sleeping": "asleep"}


def release(*models, live=None, code="", **application):
    entries = [{"model": each} if isinstance(each, str) else each for each in models]
    args = {"models": [{"engine": "simulated", "gpus_per_replica": 1, **each} for each in entries]}
    deployments = [{"name": "Gateway", "user_config": live or {}}]
    return Release({"args": args, "deployments": deployments, **application}, code)


def post_workers(controller, *statuses, silent=False):
    """One host's heartbeat, with these workers of the model `sim`."""
    records = [
        WorkerRecord(id=it.id, model="sim", status=it, state="awake", silent=silent) for it in statuses
    ]
    heartbeat = HostHeartbeat(
        place=Place(id="host", group=Group(0)),
        worker_ids=[each.id for each in statuses],
        changed=records,
    )
    return controller.post_host(heartbeat)


class ActedCluster:
    """One node, unless more `join`. A start takes one tick, unless its model is `slow` or fails."""

    def __init__(self, gpus):
        self.gpus, self.now_s, self.slow, self.streams = gpus, 0.0, set(), set()
        self.hosts, self._obeyed, self._numbers = {}, {}, itertools.count(1)
        self.controller, self.deployed, self.gateways = Controller(footprint), None, SETTLED
        self.restored, self.events, self._errors = None, [], {}
        self.more_nodes, self.growth = {}, "by hand"

    def join(self, name, gpu, spot=False):
        """A node with one GPU."""
        self.more_nodes[name] = NodeResources({"GPU": 1, f"accelerator_type:{gpu}": 1}, {}, spot)

    def lose(self, name):
        del self.more_nodes[name]
        self.hosts = {place: workers for place, workers in self.hosts.items() if place.node != name}

    @property
    def rollout(self):
        return self.controller.rollout

    def apply(self, release):
        """Returns the build's time, by which to ask for its verdict."""
        time_s, environment = next(self._numbers), release.config.get("runtime_env", {})
        self.deployed = Deployed(release, applied_s=time_s)
        self.rollout.observe(self.deployed)
        models, served = release.settings.models, self.rollout.history.served
        self.controller.post_build(Build.of(release, models, environment, served, time_s))
        return time_s

    def replace_controller(self):
        history, working = self.rollout.history, self.rollout.working
        self.controller = Controller(footprint)
        self.controller.recover(history, working)

    def workers(self, model=None):
        found = (each for workers in self.hosts.values() for each in workers.values())
        return {each.id: each.state for each in found if model in (None, each.model)}

    def catalog(self):
        return {name: model.settings for name, model in self.rollout.history.catalog.items()}

    def pass_time(self, seconds):
        for _ in range(round(seconds / POST_EVERY_S)):
            self.now_s += POST_EVERY_S
            self.controller.nodes.observe(self._nodes(), list(self.hosts), self.growth)
            if self.deployed is not None:
                deployed = Deployed(self.deployed.release, self.gateways, None, self.deployed.applied_s)
                self.restored = self.rollout.observe(deployed)
            for place in list(self.hosts):
                self._post(place)
            self._add_hosts()
            self.events += self.controller.fleet.events.take()  # before the tick logs them
            self.controller.tick(self.now_s)
        self.events += self.controller.fleet.events.take()

    def _nodes(self):
        nodes = {"node": NodeResources({"GPU": self.gpus}, {}), **self.more_nodes}
        for name, node in nodes.items():
            held = sum(place.group.node_gpus for place in self.hosts if name in place.nodes)
            nodes[name] = node._replace(available={"GPU": node.total["GPU"] - held})
        return nodes

    def _add_hosts(self):
        nodes = self.controller.nodes
        for group in self.rollout.history.target.environments if self.rollout.history.target else ():
            running = [place.id for place in self.hosts if place.group == group]
            staying = [
                place for place in self.hosts if place.group == group and place.node not in nodes.leaving
            ]
            for _ in range((self.controller.hosts_wanted(group.name, running) or 0) - len(staying)):
                free = (name for name, it in self._nodes().items() if it.available["GPU"] >= group.node_gpus)
                if len(names := [name for name in free if nodes.takes(name, group)]) >= group.nodes:
                    id, others = f"host-{next(self._numbers)}", tuple(names[1 : group.nodes])
                    place = Place(id=id, group=group, node=names[0], other_nodes=others)
                    self.hosts[place], self._obeyed[place] = {}, 0

    def _post(self, place):
        workers, failures = self.hosts[place], []
        for id, each in list(workers.items()):
            if each.state == "starting" and (error := self._errors[id]):
                failures.append(StartFailure(id, each.model, each.version, error))
            if each.state == "stopping" or (each.state == "starting" and error):
                del workers[id]
                continue
            state = "awake" if each.state == "starting" and each.model not in self.slow else each.state
            told = "draining" if state == "draining" else "running"
            status = replace(each.status, state=told, running=int(id in self.streams))
            workers[id] = replace(each, state=_ENDS_IN.get(state, state), status=status)
        heartbeat = HostHeartbeat(
            place=place,
            obeyed=self._obeyed[place],
            worker_ids=list(workers),
            changed=list(workers.values()),
            failures=failures,
            free_bytes=2**40,
        )
        reply = self.controller.post_host(heartbeat)
        for order in reply.orders:
            workers[order.worker.id], self._obeyed[place] = order.worker, order.number
            if order.kind == "start":
                self._errors[order.worker.id] = order.settings.simulated.start_error
        if reply.release and not workers:
            del self.hosts[place]
