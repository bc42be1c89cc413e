// Calls to the server, and what the page knows from them.

const POLL_MS = 1000;
const LIST_MS = 5000;

// All that was learnt with one key. Another key gets a new visit, and the calls of the last are aborted.
const newVisit = () => ({
  ended: new AbortController(),
  role: null, // "operator" or "client", once the key has worked
  status: null, // the last /status
  trouble: null, // why the last poll failed
  cards: [], // the key's own models and adapters
  listed: { at: 0, names: "" },
  samples: new Map(), // by model
  conversations: new Map(), // by model
  keys: null, // the last /keys
  loadedAs: null, // the role with which the view was loaded
  knownEvents: null, // those of the last status; what the first one holds is not news
});
let visit = newVisit();

function unreachable(error) {
  throw error.name === "AbortError" ? error : Object.assign(new Error("The server cannot be reached."), { status: 0 });
}

// Paths are relative, so that the page works under a route prefix. An error's status is 0 if nothing answered.
async function call(path, { method = "GET", json, body, signal } = {}) {
  const key = byId("key").value.trim();
  if (/[^ -~]/.test(key)) {
    throw Object.assign(new Error("The API key has a character that a header cannot carry."), { status: 401 });
  }
  const response = await fetch(path, {
    method,
    headers: { ...(key && { Authorization: `Bearer ${key}` }), ...(json && { "Content-Type": "application/json" }) },
    body: json ? JSON.stringify(json) : body,
    signal: AbortSignal.any([visit.ended.signal, signal].filter(Boolean)),
    cache: "no-store",
  }).catch(unreachable);
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({}));
  const message = error?.message ?? error ?? `The server is not answering properly (status ${response.status}).`;
  const details = { status: response.status, code: error?.code, retryS: response.headers.get("Retry-After") };
  throw Object.assign(new Error(message), details);
}

const read = async (path, options) => (await call(path, options)).json().catch(unreachable);

// The server words its errors for programmers and operators. Someone in the playground may be neither.
function plainly({ status, code, message, retryS }) {
  if (status === 401 && !byId("key").value.trim()) return "This server needs an API key. Enter one above.";
  if (status === 413) return "That is more data than the server takes at once.";
  if (code === "context_length_exceeded") return "The message is too long for this model. Shorten it.";
  if (code === "queue_full" || code === "queue_timeout") return "The model is too busy. Try again in a moment.";
  if (code === "rate_limit_exceeded") return `This key has reached its rate limit. Try again in ${retryS ?? 1} s.`;
  if (/is an image, but/.test(message)) return "This model does not take pictures.";
  const sentences = message
    .replace(/'messages\[\S+'/g, "an attachment")
    .replace(/, or raise [^ ]*[._]\w+|, or raise the model's \w+/, "");
  const [first, ...others] = sentences.split(/(?<=\.) (?=[A-Z])/);
  return [capital(first), ...others.filter((sentence) => !/[a-z][._][a-z]|'\w+: /.test(sentence))].join(" ");
}

// Shows why `work` failed in the banner, unless the key has changed meanwhile.
async function reporting(banner, work, wording = (error) => (error.status === 401 ? plainly(error) : error.message)) {
  const { signal } = visit.ended;
  try {
    await work();
    if (!signal.aborted) show(byId(banner));
  } catch (error) {
    if (!signal.aborted && error.name !== "AbortError") show(byId(banner), wording(error));
  }
}

async function learn(own) {
  const signal = AbortSignal.timeout(5 * POLL_MS);
  const status = await read("status", { signal }).catch((error) =>
    error.status === 403 ? null : Promise.reject(error),
  );
  // Unlike /status, /v1/models counts as a request, so it is read only when it may have changed.
  const names = JSON.stringify(status && [status.models, status.adapters].map((list) => list.map((each) => each.name)));
  if (names !== own.listed.names || (!status && Date.now() - own.listed.at > LIST_MS)) {
    own.cards = (await read("v1/models", { signal })).data.filter((card) => card.id === card.root);
    own.listed = { at: Date.now(), names };
  }
  Object.assign(own, { status, role: status ? "operator" : "client", trouble: null });
}

async function poll(own, changed) {
  while (!own.ended.signal.aborted) {
    await learn(own).catch((error) => (own.trouble = error));
    if (own === visit) changed();
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
  }
}

const chosenCard = () => visit.cards.find((card) => card.id === byId("model").value);

// An adapter's figures are those of its base model.
function statusOf(name) {
  const base = visit.cards.find((card) => card.id === name)?.parent ?? name;
  return visit.status?.models.find((model) => model.name === base);
}
