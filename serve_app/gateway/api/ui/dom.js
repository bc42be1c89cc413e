// Building and updating the page. The scripts are joined into one module, in the order that __init__.py gives.

const byId = (id) => document.getElementById(id);
const on = (id, type, listener) => byId(id).addEventListener(type, listener);
const whole = (number) => Math.round(number).toLocaleString("en");
const counted = (number, noun) => `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;
const percent = (share) =>
  share.toLocaleString("en", { style: "percent", maximumSignificantDigits: share < 0.1 ? 2 : 3 });
const brief = (number) => number.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 3 });
const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
const capital = (text) => text[0].toUpperCase() + text.slice(1);
const matches = (name, filter) => name.toLowerCase().includes(byId(filter).value.trim().toLowerCase());

// Strings become text nodes, so nothing from the server is ever parsed as HTML.
// `attributes` may be only a class. Null, false and "" among the children are left out.
function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(typeof attributes === "string" ? { class: attributes } : attributes)) {
    if (value !== "") node.setAttribute(name, value);
  }
  node.append(...children.flat().filter(Boolean));
  return node;
}

const element = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const shape = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const pill = (state) => element("span", `pill ${state}`, state);

// Changes only what differs, so that a selection and the focus stay, and a screen reader hears only news.
// A node with a `data-key` is matched by that, and any other by its place.
function show(parent, ...children) {
  const wanted = [...fill(new DocumentFragment(), {}, children).childNodes];
  const names = (nodes) => nodes.map((node, place) => `${node.nodeName} ${node.dataset?.key ?? place}`);
  const present = new Map(names([...parent.childNodes]).map((name, place) => [name, parent.childNodes[place]]));
  const nodes = names(wanted).map((name, place) => {
    const old = present.get(name);
    present.delete(name);
    return old ? update(old, wanted[place]) : wanted[place];
  });
  present.forEach((node) => node.remove());
  nodes.forEach(
    (node, place) => node === parent.childNodes[place] || parent.insertBefore(node, parent.childNodes[place]),
  );
}

function update(old, next) {
  if (old.isEqualNode(next)) return old;
  if (old instanceof Text) {
    if (next.data.startsWith(old.data)) old.appendData(next.data.slice(old.length));
    else old.data = next.data;
    return old;
  }
  for (const name of old.getAttributeNames()) if (!next.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of next.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  show(old, ...next.childNodes);
  return old;
}

// A row is its key and then its cells. A title that begins with # heads a column of numbers.
function table(titles, rows, ifEmpty) {
  if (!rows.length) return element("p", "muted", ifEmpty);
  const columns = titles.map((title) => ({
    class: title[0] === "#" ? "number" : "",
    "data-title": title.replace("#", ""),
  }));
  const head = element(
    "tr",
    "",
    columns.map((column) => element("th", column.class, column["data-title"])),
  );
  const body = rows.map(([key, ...cells]) =>
    element(
      "tr",
      { "data-key": key },
      cells.map((cell, place) => element("td", columns[place], cell)),
    ),
  );
  return element("table", "", element("thead", "", head), element("tbody", "", body));
}

const clockTime = (time) => new Date(time * 1000).toLocaleTimeString("en-GB");
const dateTime = (time) => new Date(time * 1000).toLocaleString("en-GB", { dateStyle: "medium", timeStyle: "short" });
const entry = (key, when, ...text) =>
  element("li", { "data-key": key }, element("time", "", when), element("span", "", ...text));
const showList = (id, entries, ifEmpty) => show(byId(id), entries.length ? entries : element("li", "none", ifEmpty));
const meter = (value, max, label) => [element("progress", { value, max, "aria-hidden": true }), label];

function announce(text) {
  const log = byId("announcer");
  log.append(element("p", "", text));
  if (log.childNodes.length > 5) log.firstChild.remove();
}

// What is kept lasts as long as the tab. Where the browser forbids storage, it lasts as long as the page.
function keep(name, value) {
  try {
    sessionStorage.setItem(`forebay-${name}`, JSON.stringify(value));
    return true;
  } catch {
    return false;
  }
}

function kept(name) {
  try {
    return JSON.parse(sessionStorage.getItem(`forebay-${name}`));
  } catch {
    return null;
  }
}
