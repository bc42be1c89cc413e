// API keys: an operator lists, creates, changes and revokes them, and a client sees its own.

const BUDGETS = {
  tokens_per_day: "Tokens a day",
  tokens_per_month: "Tokens a month",
  cost_per_day: "Cost a day",
  cost_per_month: "Cost a month",
};
const LIMITS = {
  requests_per_minute: "Requests a minute",
  tokens_per_minute: "Tokens a minute",
  max_concurrent_requests: "Requests at once",
  weight: "Weight",
  priority: "Priority",
};
const LABELS = {
  ...BUDGETS,
  ...LIMITS,
  models: "Models",
  role: "Role",
  expires_at: "Expires",
  cache_group: "Cache group",
};
const SOURCES = { environment: "The environment", file: "The keys file", store: "The store" };
const CHANGES = { create: "created", update: "changed", rotate: "replaced the secret of", revoke: "revoked" };

const keyFields = byId("key-form").elements;
const keyPath = (name) => `keys/${encodeURIComponent(name)}`;
const isCost = (name) => name.startsWith("cost");
let edited = null; // the key in the form, which is null for a new one, and the form's first values

function setting(name, value) {
  if (name === "expires_at" && value) return `Expires: ${dateTime(value)}`;
  return `${LABELS[name] ?? name}: ${
    value === null
      ? "removed"
      : [value]
          .flat()
          .map((each) => each.toLocaleString("en"))
          .join(", ") || "none"
  }`;
}

function spending({ limits, spent }) {
  if (!spent) return "–";
  const budgets = Object.keys(BUDGETS).filter((name) => name in limits);
  if (!budgets.length) return `${counted(spent.tokens_per_month, "token")} this month`;
  return budgets.map((name) => {
    const [format, unit] = isCost(name) ? [money, visit.keys.currency.toUpperCase()] : [whole, "tokens"];
    const text = `${format(spent[name])} of ${format(limits[name])} ${unit} ${name.endsWith("day") ? "today" : "this month"}`;
    const isOut = spent[name] >= limits[name];
    return element(
      "div",
      isOut ? "red" : "",
      meter(isOut ? 1 : spent[name] / limits[name], 1, isOut ? `${text}: used up` : text),
    );
  });
}

function keyActions({ name, source, status }) {
  if (source !== "store") return element("small", "", "Change it in its source");
  const button = (action, label) =>
    element("button", { "data-action": action, "data-name": name, "aria-label": `${label} ${name}` }, label);
  const changes = status === "shadowed" ? [] : [button("change", "Change"), button("rotate", "Rotate")];
  return status !== "revoked" && element("div", "buttons", changes, button("revoke", "Revoke"));
}

function keyRow(key) {
  const { name, source, status, role, limits, hint, expires_at, created_by, revoked_at } = key;
  const small = (text) => text && element("small", "", text);
  const until = revoked_at
    ? `since ${dateTime(revoked_at)}`
    : expires_at && `${status === "expired" ? "since" : "until"} ${dateTime(expires_at)}`;
  const others = Object.entries(limits).filter(([each]) => !BUDGETS[each]);
  return [
    `${source} ${name}`,
    [element("b", "", name), small(hint ? `${role}, ends in ${hint}` : role)],
    [pill(status), small(status === "shadowed" ? "by the other key of this name" : until)],
    [SOURCES[source], small(created_by && `made by ${created_by}`)],
    spending(key),
    others.length ? others.map((each) => element("div", "", setting(...each))) : "None",
    ...(visit.role === "operator" ? [keyActions(key)] : []),
  ];
}

function showKeys() {
  const keys = visit.keys?.data;
  const isOperator = visit.role === "operator";
  const found = keys?.filter((key) => matches(key.name, "key-filter"));
  const titles = ["Key", "Status", "Source", "Spent", "Limits", ...(isOperator ? ["Actions"] : [])];
  const none = keys?.length
    ? "No key has such a name."
    : "Keys are off. To turn them on, start the server with FOREBAY_API_KEYS=operator:SECRET.";
  show(byId("key-list"), keys && table(titles, found.slice(0, MAX_ROWS).map(keyRow), none));
  const count =
    found?.length > MAX_ROWS
      ? `The first ${MAX_ROWS} of ${whole(found.length)} keys`
      : counted(found?.length ?? 0, "key");
  const note = !isOperator
    ? "This is your key. Only an operator can change it."
    : canManageKeys()
      ? count
      : "This server has no store, so keys cannot be made here.";
  show(byId("keys-note"), keys?.length > 0 && note);
  byId("new-key").hidden = byId("key-changes").parentNode.hidden = !canManageKeys();
}

// With no store there is no spending, and nowhere to keep a key.
const canManageKeys = () => visit.role === "operator" && Boolean(visit.keys?.data[0]?.spent);

function changeEntry({ number, time, by, action, name, settings }) {
  const what = Object.entries(settings)
    .map((each) => setting(...each))
    .join("; ");
  return entry(number, dateTime(time), `${by} ${CHANGES[action]} `, element("b", "", name), ".", what && ` ${what}`);
}

function loadKeys() {
  return reporting("keys-error", async () => {
    visit.keys = await read("keys");
    showKeys();
    if (!canManageKeys()) return;
    const { data, has_more } = await read("key-changes");
    const older = has_more ? [element("li", "none", "GET /key-changes has the older ones.")] : [];
    showList("key-changes", [...data.map(changeEntry), ...older], "No key has been changed yet.");
  });
}

const localTime = (date) => new Date(date - date.getTimezoneOffset() * 60_000).toISOString().slice(0, 16);
const settingFields = () => [...keyFields].filter((field) => LABELS[field.name]);

function editKey(key) {
  byId("key-form").reset();
  show(byId("key-title"), key ? `Change ${key.name}` : "New key");
  show(byId("key-form-error"));
  Object.assign(keyFields.name, { value: key?.name ?? "", disabled: Boolean(key) });
  byId("inherit").hidden = true;
  const own = { ...key?.own_limits, role: key?.role === "operator" ? "operator" : "" };
  if (key?.expires_at) own.expires_at = localTime(new Date(key.expires_at * 1000));
  for (const field of settingFields()) {
    field.value = [own[field.name] ?? ""].flat().join(", ");
    field.placeholder = field.name in own ? "" : [key?.limits[field.name] ?? ""].flat().join(", ");
  }
  edited = { key, values: new FormData(byId("key-form")) };
  byId("key-dialog").showModal();
}

function valueOf({ name, value, type }) {
  if (name === "role") return value || "client";
  if (!value.trim()) return null;
  if (name === "models")
    return value
      .split(",")
      .map((each) => each.trim())
      .filter(Boolean);
  return type === "number" ? Number(value) : Math.floor(new Date(value) / 1000);
}

// Only what was edited is sent, so that another operator's change to the rest stays.
async function saveKey() {
  const changed = settingFields().filter((field) => field.value !== edited.values.get(field.name));
  const json = Object.fromEntries(changed.map((field) => [field.name, valueOf(field)]));
  let reply = {};
  if (!edited.key) {
    const creation = { ...json, name: keyFields.name.value, inherit: keyFields.inherit.checked };
    reply = await read("keys", { method: "POST", json: creation });
  } else if (changed.length) await call(keyPath(edited.key.name), { method: "PATCH", json });
  byId("key-dialog").close();
  if (reply.secret) showSecret(reply);
  loadKeys();
}

function formError({ status, message }) {
  if (status === 409 && message.includes('"inherit"')) {
    byId("inherit").hidden = false;
    return "An earlier key had this name. Choose another, or tick the box below.";
  }
  if (status === 409 && message.includes("/rotate")) return "A key with this name exists. Choose another name.";
  return message.replace(/^\w+(?=:)/, (name) => LABELS[name] ?? name).replace(", in Unix seconds", "");
}

function showSecret({ name, secret }) {
  show(byId("secret-title"), `The secret of ${name}`);
  show(byId("secret"), secret);
  byId("secret-dialog").showModal();
}

async function act({ action, name }) {
  if (action === "change") return editKey(visit.keys.data.find((key) => key.source === "store" && key.name === name));
  if (action === "rotate" && confirm(`Give ${name} a new secret? Its present one stops working at once.`)) {
    showSecret(await read(`${keyPath(name)}/rotate`, { method: "POST" }));
  } else if (
    action === "revoke" &&
    confirm(`Revoke ${name}? Its requests end and its stored work is cancelled. This cannot be undone.`)
  ) {
    await call(keyPath(name), { method: "DELETE" });
    byId("new-key").focus(); // the button that had the focus is about to go
  } else return;
  loadKeys();
}

function forgetKeys() {
  document.querySelectorAll("dialog").forEach((dialog) => dialog.close());
  byId("key-form").reset();
  byId("key-filter").value = "";
  for (const id of ["key-changes", "keys-error", "key-title"]) show(byId(id));
  showKeys();
}

for (const [id, labels] of Object.entries({ "budget-fields": BUDGETS, "limit-fields": LIMITS })) {
  const input = (name) =>
    element("input", { name, type: "number", step: isCost(name) || name === "weight" ? "any" : 1 });
  show(
    byId(id),
    Object.entries(labels).map(([name, label]) => element("label", "", label, input(name))),
  );
}
for (const button of document.querySelectorAll("dialog .close")) {
  button.addEventListener("click", () => button.closest("dialog").close());
}
on("key-filter", "input", showKeys);
on("reload-keys", "click", loadKeys);
on("new-key", "click", () => editKey(null));
on("key-list", "click", ({ target }) => target.dataset.action && reporting("keys-error", () => act(target.dataset)));
on("key-form", "submit", async (event) => {
  event.preventDefault();
  if (edited.saving) return;
  edited.saving = true;
  await reporting("key-form-error", saveKey, formError);
  edited.saving = false;
});
on("secret-dialog", "close", () => ["secret", "secret-title", "copied"].forEach((id) => show(byId(id))));
on("copy", "click", () => {
  // navigator.clipboard is missing on plain HTTP, which is how many reach a cluster.
  getSelection().selectAllChildren(byId("secret"));
  show(byId("copied"), document.execCommand("copy") ? "Copied." : "Copy the selected text.");
});
