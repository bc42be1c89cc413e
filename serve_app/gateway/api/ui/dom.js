// What the other scripts share. They are joined into one module, in the order that __init__.py gives.

const byId = (id) => document.getElementById(id);
const whole = (number) => Math.round(number).toLocaleString("en");
const counted = (number, noun) => `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;

// Strings become text nodes, so nothing from the server is ever parsed as HTML.
function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

// The key lasts as long as the tab. Where the browser forbids storage, it lasts as long as the page.
try {
  byId("key").value = sessionStorage.getItem("forebay-key") ?? "";
  byId("key").addEventListener("input", () => sessionStorage.setItem("forebay-key", byId("key").value));
} catch {}

// Paths are relative, so that the page works under a route prefix.
async function call(path, options = {}) {
  const key = byId("key").value.trim();
  if (/[^ -~]/.test(key)) {
    throw Object.assign(new Error("The API key has a character that a header cannot carry."), { status: 401 });
  }
  const headers = { ...options.headers, ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers, cache: "no-store" });
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({}));
  const message = error?.message ?? error ?? `The server answered ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}
