// Each GPU with what is awake and asleep on it, why each swap happened, and every model at a glance.

const WORKER_ORDER = ["awake", "waking", "starting", "draining", "sleeping", "stopping", "asleep"];

const modelLink = (name) => element("a", { href: "#overview", "data-model": name }, name);

function workerItem({ id, model, state, share, reason }, hasGpu) {
  const download = statusOf(model)?.replicas.find((replica) => replica.id === id)?.download;
  return element(
    "li",
    { "data-key": id },
    element("div", "line", modelLink(model), pill(state), hasGpu && element("span", "far muted", percent(share))),
    element("small", "", reason),
    download && element("div", "", meter(download.done_bytes, download.total_bytes, downloaded(download))),
  );
}

function hostPanel({ id, node, other_nodes, gpu_ids, state, workers }) {
  const ordered = workers.toSorted((a, b) => WORKER_ORDER.indexOf(a.state) - WORKER_ORDER.indexOf(b.state));
  const hasGpu = gpu_ids.length > 0;
  let used = 0;
  const parts = ordered.map((worker) => {
    used += worker.share;
    return shape("rect", { class: worker.state, x: used - worker.share, width: worker.share, height: 1 });
  });
  const title = hasGpu ? `GPU${gpu_ids.length > 1 ? "s" : ""} ${gpu_ids.join(", ")}` : "No GPU";
  const nodes = node && [node, ...other_nodes].map((each) => each.slice(0, 8)).join(" and ");
  const about = [node && `node ${nodes}`, hasGpu && `${percent(used)} full`].filter(Boolean).join(", ");
  return element(
    "section",
    { class: "panel", "data-key": id },
    element(
      "div",
      "line",
      element("h2", "", title),
      state !== "running" && pill(state),
      element("small", "far", about),
    ),
    hasGpu &&
      shape("svg", { class: "memory", viewBox: "0 0 1 1", preserveAspectRatio: "none", "aria-hidden": true }, parts),
    element(
      "ul",
      "",
      ordered.length ? ordered.map((worker) => workerItem(worker, hasGpu)) : element("li", "none", "Nothing is on it."),
    ),
  );
}

function stateOf(model) {
  if (inState(model, "running")) return "awake";
  return ["waking", "starting", "draining", "asleep"].find((state) => inState(model, state)) ?? "stopped";
}

function showGpus() {
  const { hosts = [], models = [], events = [] } = visit.status ?? {};
  const wanted = (name) => matches(name, "gpu-filter");
  const states = Map.groupBy(models, stateOf);
  const order = [...WORKER_ORDER, "stopped"].filter((state) => states.has(state));
  const tally = order.map((state) => `${states.get(state).length} ${state}`).join(", ");
  show(
    byId("gpu-summary"),
    `${counted(sum(hosts.map((host) => host.gpu_ids.length * (1 + host.other_nodes.length))), "GPU")}, ${counted(models.length, "model")}: ${tally}`,
  );
  show(
    byId("hosts"),
    hosts.filter((host) => wanted("") || host.workers.some((worker) => wanted(worker.model))).map(hostPanel),
  );
  showList(
    "swaps",
    events
      .filter((event) => SWAPS[event.kind] && wanted(event.model ?? ""))
      .map(eventEntry)
      .reverse(),
    "None yet.",
  );
  const rows = order.flatMap((state) =>
    states
      .get(state)
      .filter((model) => wanted(model.name))
      .map(({ name, running, queued, tokens_per_second }) => [
        name,
        modelLink(name),
        pill(state),
        whole(running),
        whole(queued),
        whole(tokens_per_second),
      ]),
  );
  show(
    byId("all-models"),
    table(["Model", "State", "#Running", "#Queued", "#Tokens/s"], rows, "No model has such a name."),
  );
}

on("gpu-filter", "input", showGpus);
