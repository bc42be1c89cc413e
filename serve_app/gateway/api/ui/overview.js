// The server's health, and the chosen model's figures.

const SWAPS = { replica_started: "Started", replica_woke: "Woke", replica_slept: "Slept", replica_stopped: "Stopped" };
const EVENT_COLOURS = { requests_migrated: "amber", rollout_started: "blue", rollout_finished: "green" };

const milliseconds = (seconds) => (seconds === null ? null : 1000 * seconds);
const inState = (model, ...states) => model.replicas.filter((replica) => states.includes(replica.state)).length;
const few = (sentences) =>
  sentences.slice(0, 3).join(" ") + (sentences.length > 3 ? ` And ${sentences.length - 3} more.` : "");
const downloaded = ({ done_bytes, total_bytes }) =>
  `downloading ${percent(Math.floor((100 * done_bytes) / (total_bytes || 1)) / 100)} of ${(total_bytes / 2 ** 30).toFixed(1)} GiB`;

function health() {
  const { trouble, status, role } = visit;
  if ([401, 403].includes(trouble?.status)) {
    return ["Key needed", "amber", trouble.status === 401 ? plainly(trouble) : trouble.message];
  }
  if (trouble) return ["Unreachable", "red", `${trouble.message} Nothing here is current.`];
  if (!status) return role ? ["Client key", "blue"] : ["Connecting", ""];
  const problems = status.models.filter((model) => model.problem).map((model) => `${model.name}: ${model.problem}`);
  return problems.length ? ["Not ready", "amber", few(problems)] : ["Serving", "green"];
}

function showHealth() {
  const { status, role } = visit;
  const [label, colour, problem] = health();
  update(byId("health"), element("span", { id: "health", class: `pill ${colour}`, role: "status" }, label));
  show(byId("problem"), problem);
  const notices = [
    status?.stopped_rollout && `The last config was not rolled out. ${status.stopped_rollout}`,
    status?.rejected_settings && `The last live settings were not applied. ${status.rejected_settings}`,
    ...(status?.adapters ?? []).map(
      (each) => each.problem && `The adapter '${each.name}' is ${each.state}: ${each.problem}`,
    ),
  ];
  show(byId("notice"), few(notices.filter(Boolean)));
  document.body.classList.toggle("operator", Boolean(status));
  const note = role
    ? "This key shows no figures, because it is a client's. It can use the playground and see its own usage."
    : label === "Key needed"
      ? "No figures are shown without an operator's key."
      : "No figures have come yet.";
  document.querySelectorAll(".no-figures").forEach((panel) => show(panel, note));
}

function remember(model) {
  const time = Date.now() / 1000;
  const recent = (visit.samples.get(model.name) ?? []).filter((sample) => time - sample.time <= MAX_SPAN_S);
  const figures = !visit.trouble && {
    generated: model.tokens_per_second,
    running: model.running,
    queued: model.queued,
    ready: inState(model, "running"),
    starting: inState(model, "starting", "waking"),
    mean: milliseconds(model.recent.first_token_mean_s),
    p95: milliseconds(model.recent.first_token_p95_s),
    errors: sum(Object.values(model.recent.errors)),
  };
  visit.samples.set(model.name, [...recent, { time, ...figures }]);
}

function replicaRow({
  id,
  state,
  download,
  node,
  gpu_ids,
  running,
  slots,
  kv_used_tokens,
  kv_tokens,
  tokens_per_second,
}) {
  return [
    id,
    id,
    [
      pill(state),
      download && element("div", "", meter(download.done_bytes, download.total_bytes, downloaded(download))),
    ],
    node?.slice(0, 8) ?? "–",
    gpu_ids.join(", ") || "–",
    slots ? meter(running, slots, `${running} of ${slots}`) : "–",
    kv_tokens ? meter(kv_used_tokens, kv_tokens, `${whole((100 * kv_used_tokens) / kv_tokens)}%`) : "–",
    whole(tokens_per_second),
  ];
}

function showTarget(target) {
  if (!target) return show(byId("target"), element("small", "", "Not known yet."));
  const { first_token_s, miss_share, actual_miss_share: actual, explanation } = target;
  const figure = element(
    "span",
    actual > miss_share ? "red" : "green",
    element("b", "", actual === null ? "–" : percent(actual)),
    " late in the last day",
  );
  const aim = `The aim is that at most ${percent(miss_share)} take over ${first_token_s}\u00a0s.`;
  show(byId("target"), element("div", "figures", figure), element("small", "", aim, explanation && ` ${explanation}`));
}

const eventId = ({ time, kind, replica }) => `${time} ${kind} ${replica}`;

function eventEntry({ time, kind, message, model, replica, requests }) {
  const title = SWAPS[kind] ?? capital(kind.replaceAll("_", " "));
  const about = [model, replica, requests && counted(requests, "request")].filter(Boolean).join(", ");
  const colour = SWAPS[kind] ? "" : (EVENT_COLOURS[kind] ?? "red");
  return entry(
    eventId({ time, kind, replica }),
    clockTime(time),
    element("b", colour, title),
    about && ` (${about})`,
    ` ${message}`,
  );
}

// Swaps are routine and have a list of their own, so that they push no loss out of sight.
function showEvents() {
  const events = visit.status?.events.filter((event) => !SWAPS[event.kind]) ?? [];
  showList("events", events.map(eventEntry).reverse(), "None yet.");
  if (!visit.status) return;
  // Each process sends its own events, so a new one may be older than those that are shown.
  const news = events.findLast((event) => visit.knownEvents?.has(eventId(event)) === false && !EVENT_COLOURS[event.kind]);
  if (news) announce(eventEntry(news).lastChild.textContent);
  visit.knownEvents = new Set(events.map(eventId));
}

function showModel() {
  const model = statusOf(byId("model").value);
  const card = chosenCard();
  const least = model?.min_replicas === model?.max_replicas ? "" : `${model.min_replicas} to `;
  const about = [
    card?.parent && `adapter of ${card.parent}`,
    model && `${model.engine} engine, ${least}${counted(model.max_replicas, "replica")}`,
    card?.task === "generate" && `context of ${whole(card.max_model_len)} tokens`,
  ];
  show(byId("about"), about.filter(Boolean).join(", "));
  if (!model) {
    for (const id of ["tokens", "queue", "fleet", "first-token", "errors", "target", "replicas", "decisions"])
      show(byId(id));
    return;
  }
  const samples = visit.samples.get(model.name);
  drawLines("tokens", samples, { generated: "blue" });
  drawLines("queue", samples, { running: "blue", queued: "amber" });
  drawLines("fleet", samples, { ready: "green", starting: "amber" });
  drawLines("first-token", samples, { mean: "blue", p95: "amber" });
  const codes = Object.entries(model.recent.errors).map(([code, count]) => `${whole(count)} ${code}`);
  drawLines("errors", samples, { errors: "red" }, codes.join(", "));
  showTarget(model.first_token);
  const titles = ["Replica", "State", "Node", "GPU", "Slots", "KV cache", "#Tokens/s"];
  show(
    byId("replicas"),
    table(titles, model.replicas.map(replicaRow), "No replica is running. A request will start one."),
  );
  const decisions = model.decisions.map(({ time, replicas, reason }) =>
    entry(time, clockTime(time), element("b", "", `${counted(replicas, "replica")}.`), ` ${reason}`),
  );
  showList("decisions", decisions.reverse(), "None yet.");
}

// The playground's models come first. An operator also gets the others, for their figures.
function offerModels(wanted) {
  const option = (name) => element("option", { value: name, "data-key": name }, name);
  const usable = visit.cards.filter((card) => PLAYGROUNDS[card.task]).map((card) => card.id);
  const others = (visit.status?.models ?? []).map((model) => model.name).filter((name) => !usable.includes(name));
  show(
    byId("model"),
    usable.map(option),
    others.length > 0 && element("optgroup", { label: "Figures only" }, others.map(option)),
  );
  const names = [...usable, ...others];
  const chosen = names.includes(wanted) ? wanted : (names[0] ?? "");
  if (byId("model").value !== chosen) byId("model").value = chosen; // or an open list would jump each second
}
