// Polls /status, and shows the chosen model.

const POLL_MS = 1000;
const EVENT_COLOURS = { requests_migrated: "amber", rollout_started: "blue", rollout_finished: "green" };
const samplesByModel = new Map();
let models = [];

const milliseconds = (seconds) => (seconds === null ? null : 1000 * seconds);
const chosenModel = () => models.find((model) => model.name === byId("model").value);

function showHealth(label, colour, problem) {
  Object.assign(byId("health"), { textContent: label, className: `pill ${colour}` });
  showBanner(byId("problem"), problem);
}

function showBanner(banner, text) {
  // Written only when it changes, or a screen reader would repeat it every second.
  if (banner.textContent !== text) banner.textContent = text;
  banner.hidden = !text;
}

function remember(model) {
  const time = Date.now() / 1000;
  const inState = (state) => model.replicas.filter((replica) => replica.state === state).length;
  const recent = (samplesByModel.get(model.name) ?? []).filter((sample) => time - sample.time <= MAX_SPAN_S);
  const sample = {
    time,
    generated: model.tokens_per_second,
    running: model.running,
    queued: model.queued,
    ready: inState("running"),
    starting: inState("starting"),
    mean: milliseconds(model.recent.first_token_mean_s),
    p95: milliseconds(model.recent.first_token_p95_s),
    errors: Object.values(model.recent.errors).reduce((sum, count) => sum + count, 0),
  };
  samplesByModel.set(model.name, [...recent, sample]);
}

function usage(used, capacity, label) {
  if (!capacity) return ["–"];
  return [Object.assign(element("progress", ""), { max: capacity, value: used }), label];
}

function replicaRow(replica) {
  const cells = [
    [replica.id],
    [element("span", `pill ${replica.state}`, replica.state)],
    [replica.node?.slice(0, 15) ?? "–"],
    [replica.gpu_ids.join(", ") || "–"],
    usage(replica.running, replica.slots, `${replica.running} of ${replica.slots}`),
    usage(replica.kv_used_tokens, replica.kv_tokens, `${whole((100 * replica.kv_used_tokens) / replica.kv_tokens)}%`),
    [whole(replica.tokens_per_second)],
  ];
  return element("tr", "", ...cells.map((children) => element("td", "", ...children)));
}

function listItem(time, title, text) {
  const clock = element("time", "", new Date(time * 1000).toLocaleTimeString("en-GB"));
  return element("li", "", clock, element("span", "", title, " ", text));
}

function decisionItem({ time, replicas, reason }) {
  return listItem(time, element("b", "", counted(replicas, "replica")), reason);
}

function eventItem({ time, kind, message, model, replica, requests }) {
  const title = kind[0].toUpperCase() + kind.slice(1).replaceAll("_", " ");
  const about = [model, replica, requests && counted(requests, "request")].filter(Boolean).join(", ");
  return listItem(time, element("b", EVENT_COLOURS[kind] ?? "red", title), about ? `(${about}) ${message}` : message);
}

// A list that has not changed is left alone, so that its text can be selected and copied.
function showList(list, entries, item) {
  const content = JSON.stringify(entries);
  if (list.shown !== content) list.replaceChildren(...entries.toReversed().map(item));
  list.shown = content;
}

function showModel() {
  const model = chosenModel();
  if (!model) return; // a client's key has no figures
  const samples = samplesByModel.get(model.name);
  byId("about").textContent = `${model.engine} engine, ${model.min_replicas} to ${model.max_replicas} replicas`;
  drawChart(byId("tokens"), samples, { generated: "blue" });
  drawChart(byId("queue"), samples, { running: "blue", queued: "amber" });
  drawChart(byId("fleet"), samples, { ready: "green", starting: "amber" });
  drawChart(byId("first-token"), samples, { mean: "blue", p95: "amber" });
  const codes = Object.entries(model.recent.errors).map(([code, count]) => `${whole(count)} ${code}`);
  drawChart(byId("errors"), samples, { errors: "red" }, codes.join(", "));
  byId("replicas").replaceChildren(...model.replicas.map(replicaRow));
  showList(byId("decisions"), model.decisions, decisionItem);
}

function updateModelList(names) {
  const offered = [...byId("model").options].map((option) => option.value);
  if (JSON.stringify(names) !== JSON.stringify(offered)) offerModels(names);
}

// A client's key may not read /status, but it may chat with its own models.
async function showClientModels() {
  const { data } = await (await call("v1/models", { signal: AbortSignal.timeout(5 * POLL_MS) })).json();
  const names = data.filter((model) => model.task === "generate" && model.id === model.root).map((model) => model.id);
  if (names.length) updateModelList(names);
  showHealth("Client key", "blue", "The charts need an operator's key. The playground works with this one.");
}

function showStatus(status) {
  updateModelList(status.models.map((model) => model.name));
  models = status.models;
  models.forEach(remember);
  const problems = models.filter((model) => model.problem).map((model) => `${model.name}: ${model.problem}`);
  if (problems.length) showHealth("Not ready", "amber", problems.join(" "));
  else showHealth("Serving", "green", "");
  const notices = [
    status.stopped_rollout && `The last config was not rolled out. ${status.stopped_rollout}`,
    status.rejected_settings && `The last live settings were not applied. ${status.rejected_settings}`,
    ...status.adapters.map((each) => each.problem && `The adapter '${each.name}' is ${each.state}: ${each.problem}`),
  ];
  showBanner(byId("notice"), notices.filter(Boolean).join(" "));
  showList(byId("events"), status.events, eventItem);
  showModel();
}

async function poll() {
  try {
    await call("status", { signal: AbortSignal.timeout(5 * POLL_MS) }).then(
      async (response) => showStatus(await response.json()),
      (error) => (error.status === 403 ? showClientModels() : Promise.reject(error)),
    );
  } catch (error) {
    if (![401, 403].includes(error.status)) {
      showHealth("Unreachable", "red", `The figures are not current. ${error.message}`);
    } else showHealth("Key needed", "amber", byId("key").value ? error.message : "Enter an API key above.");
  }
  setTimeout(poll, POLL_MS);
}

byId("model").addEventListener("change", showModel);
byId("key-form").addEventListener("submit", (event) => event.preventDefault());
poll();
