// Ties the parts together: which view shows, what follows a poll, and what a change of key forgets.

const PLAYGROUNDS = { generate: "chat", transcribe: "speech" }; // by a model's task
const TYPING_MS = 250; // a key is tried once its typing pauses

let wantedModel = kept("model");
let lastKey = (byId("key").value = kept("key") ?? "");

const currentView = () => (byId(`${location.hash.slice(1)}-view`) ? location.hash.slice(1) : "overview");

function showPlayground() {
  const playground = visit.role ? PLAYGROUNDS[chosenCard()?.task] : "chat";
  for (const id of Object.values(PLAYGROUNDS)) byId(id).hidden = id !== playground;
  byId("no-playground").hidden = Boolean(playground);
  show(
    byId("no-playground"),
    byId("model").value ? "There is no playground for this model." : "This key has no model to chat with.",
  );
  showChat();
}

function refresh() {
  showHealth();
  offerModels(wantedModel);
  // A message that was sent before the list of models came went to the first of them.
  const unnamed = visit.conversations.get("");
  if (unnamed && byId("model").value) {
    if (unnamed.turns.length)
      visit.conversations.set(byId("model").value, Object.assign(unnamed, { model: byId("model").value }));
    visit.conversations.delete("");
  }
  showPlayground();
  showEvents();
  showModel();
  if (currentView() === "gpus" || !visit.status) showGpus();
}

function loadView() {
  if (visit.role) ({ usage: loadUsage, keys: loadKeys })[currentView()]?.();
  visit.loadedAs = visit.role;
}

function openView() {
  for (const link of document.querySelectorAll("nav a")) {
    const isCurrent = link.hash === `#${currentView()}`;
    link.ariaCurrent = isCurrent ? "page" : null;
    byId(`${link.hash.slice(1)}-view`).hidden = !isCurrent;
  }
  refresh();
  loadView();
}

function forgetFigures() {
  Object.assign(visit, { role: null, status: null, keys: null });
  forgetUsage();
  forgetKeys();
}

function polled() {
  // A key that has expired or been revoked shows no figures. Its chat stays until the key is changed.
  if (visit.role && [401, 403].includes(visit.trouble?.status)) forgetFigures();
  visit.status?.models.forEach(remember);
  refresh();
  if (visit.loadedAs !== visit.role) loadView();
}

function chooseModel(name) {
  keep("model", (wantedModel = name));
  forgetSpeech();
  show(byId("chat-error"));
  refresh();
}

function changeKey() {
  const key = byId("key").value.trim();
  if (key === lastKey) return;
  keep("key", (lastKey = key));
  // What was drafted before any key worked is no other key's.
  if (visit.cards.length || [...visit.conversations.values()].some((chat) => chat.turns.length)) {
    byId("prompt").value = "";
    setPictures([]);
  }
  visit.ended.abort();
  visit = newVisit();
  forgetFigures();
  byId("gpu-filter").value = "";
  show(byId("announcer"));
  chooseModel(null);
  keepChats();
  setTimeout(poll, TYPING_MS, visit, polled);
}

// Left to the browser, a dropped file would replace the page.
document.addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
document.addEventListener("drop", (event) => {
  const files = [...event.dataTransfer.files];
  if (!files.length) return;
  event.preventDefault();
  if (byId("chat").checkVisibility()) attach(files);
  else if (byId("speech").checkVisibility()) transcribe(files[0]);
});
on("key", "input", changeKey);
on("model", "change", ({ target }) => chooseModel(target.value));
on("gpus-view", "click", ({ target }) => target.dataset.model && chooseModel(target.dataset.model));
addEventListener("hashchange", openView);

restoreChats();
openView();
poll(visit, polled);
