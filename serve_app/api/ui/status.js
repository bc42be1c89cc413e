// Polls /status, and shows the chosen model.

const POLL_MS = 1000;
const samplesByModel = new Map();
let models = [];

const chosenModel = () => models.find((model) => model.name === byId("model").value);

function showHealth(label, colour, problem) {
  Object.assign(byId("health"), { textContent: label, className: `pill ${colour}` });
  // Written only when it changes, or a screen reader would repeat it every second.
  if (byId("problem").textContent !== problem) byId("problem").textContent = problem;
  byId("problem").hidden = !problem;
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

function decisionItem({ time, replicas, reason }) {
  const clock = element("time", "", new Date(time * 1000).toLocaleTimeString("en-GB"));
  return element("li", "", clock, element("b", "", counted(replicas, "replica")), element("span", "", reason));
}

function showModel() {
  const model = chosenModel();
  const samples = samplesByModel.get(model.name);
  byId("about").textContent = `${model.engine} engine, ${model.min_replicas} to ${model.max_replicas} replicas`;
  drawChart(byId("tokens"), samples, { generated: "blue" });
  drawChart(byId("queue"), samples, { running: "blue", queued: "amber" });
  drawChart(byId("fleet"), samples, { ready: "green", starting: "amber" });
  byId("replicas").replaceChildren(...model.replicas.map(replicaRow));
  byId("decisions").replaceChildren(...model.decisions.slice(-20).reverse().map(decisionItem));
}

function showStatus(status) {
  const names = (list) => JSON.stringify(list.map((model) => model.name));
  if (names(status.models) !== names(models)) {
    byId("model").replaceChildren(...status.models.map((model) => new Option(model.name, model.name)));
  }
  models = status.models;
  models.forEach(remember);
  const problems = models.filter((model) => model.problem).map((model) => `${model.name}: ${model.problem}`);
  if (problems.length) showHealth("Not ready", "amber", problems.join(" "));
  else showHealth("Serving", "green", "");
  showModel();
}

async function poll() {
  try {
    const response = await call("status", { signal: AbortSignal.timeout(5 * POLL_MS) });
    showStatus(await response.json());
  } catch (error) {
    if (error.status !== 401) showHealth("Unreachable", "red", `The figures are not current. ${error.message}`);
    else showHealth("Key needed", "amber", byId("key").value ? error.message : "Enter an API key above.");
  }
  setTimeout(poll, POLL_MS);
}

byId("model").addEventListener("change", showModel);
byId("key-form").addEventListener("submit", (event) => event.preventDefault());
poll();
