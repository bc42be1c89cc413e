// The chat: a conversation for each model, and the draft of the next message.

const PATIENCE_MS = 2000; // after this long with no text, the chat says why it waits
const MAX_TURNS = 200;

// `replying` is the AbortController of the reply that is streaming.
function conversation(model = byId("model").value) {
  if (!visit.conversations.has(model)) visit.conversations.set(model, { model, turns: [], replying: null });
  return visit.conversations.get(model);
}

function replyBubble(turn, chat) {
  const { reasoning, answer, tokens, atLimit, firstTokenMs, ending, failed, remark } = turn;
  const hasBegun = firstTokenMs != null;
  const isLate = Date.now() - (turn.heardAt ?? turn.sentAt) > PATIENCE_MS;
  const waiting =
    !turn.ended && (isLate ? whyWaiting(chat.model, hasBegun) : !hasBegun && "Waiting for the first token…");
  if (waiting && isLate && waiting.replace(/\d/g, "") !== turn.announced) {
    turn.announced = waiting.replace(/\d/g, "");
    announce(waiting);
  }
  const figures =
    hasBegun && `${counted(tokens, "token")}${atLimit ? " (the limit)" : ""}, first token in ${whole(firstTokenMs)} ms`;
  const note = (className, text) => text && element("small", className, text);
  return element(
    "div",
    "message assistant",
    element("div", "reasoning", reasoning),
    element("div", "answer", answer.trimStart()),
    [
      note("count", figures),
      note(isLate ? "amber" : "", waiting),
      note(failed ? "red" : "", ending),
      note("amber", remark),
    ],
  );
}

// A turn keeps its own nodes, because pictures are too costly to build again for each token.
const turnViews = new WeakMap();

function turnView(turn, chat) {
  if (!turnViews.has(turn)) {
    const question = element(
      "div",
      "message user",
      turn.pictures.map(picture),
      element("div", "", turn.text),
      element("small", ""),
    );
    turnViews.set(turn, element("div", "turn", question, element("div", "")));
  }
  const view = turnViews.get(turn);
  view.classList.toggle("left-out", Boolean(turn.leftOut));
  show(view.firstChild.lastChild, turn.leftOut ?? turn.picturesLeftOut);
  update(view.lastChild, replyBubble(turn, chat));
  return view;
}

function showChat() {
  const chat = conversation();
  const list = byId("messages");
  const views = chat.turns.map((turn) => turnView(turn, chat));
  for (const view of [...list.children]) if (!views.includes(view)) view.remove();
  list.append(...views.slice(list.children.length));
  // They stay where they are and keep the focus, so that no click lands on the other one.
  byId("send").ariaDisabled = Boolean(chat.replying);
  byId("stop").ariaDisabled = !chat.replying;
}

async function converse(chat, turn) {
  const own = visit;
  const { signal } = chat.replying;
  let frame = null;
  const changed = () => (frame ??= requestAnimationFrame(() => ((frame = null), turnView(turn, chat))));
  try {
    const response = await requestReply(chat.model, chat.turns.slice(0, -1), turn, signal);
    showChat();
    await readReply(response, turn, changed);
  } catch (error) {
    if (own !== visit) return;
    if (signal.aborted) turn.ending = "Stopped.";
    else if (turn.firstTokenMs != null) Object.assign(turn, { ending: plainly(error), failed: true });
    else return giveBack(chat, turn, error);
  }
  finish(turn);
  announce([turn.answer, turn.ending, turn.remark].filter(Boolean).join(" "));
}

function finish(turn) {
  turn.ended = true;
  if (!turn.answer) turn.leftOut = "The model will not see this, because it got no answer.";
}

// Nothing came of the message, so it becomes the draft again, ahead of anything typed since.
function giveBack(chat, turn, error) {
  chat.turns = chat.turns.filter((each) => each !== turn);
  byId("prompt").value = [turn.text, byId("prompt").value].filter(Boolean).join("\n");
  setPictures([...turn.pictures, ...attached]);
  show(
    byId("chat-error"),
    `Not sent. ${error.message === CUT ? "The connection to the server was lost." : plainly(error)}`,
  );
}

async function send() {
  await reading;
  const chat = conversation();
  const text = byId("prompt").value.trim();
  if (chat.replying || (!text && !attached.length)) return;
  if (!byId("temperature").reportValidity() || !byId("max-tokens").reportValidity()) return;
  const turn = { text, pictures: attached, reasoning: "", answer: "", tokens: 0, sentAt: Date.now() };
  byId("prompt").value = "";
  setPictures([]);
  show(byId("chat-error"));
  Object.assign(chat, { turns: [...chat.turns.slice(1 - MAX_TURNS), turn], replying: new AbortController() });
  showChat();
  byId("transcript").scrollTop = 0; // its end, as the list is laid out in reverse
  await converse(chat, turn);
  chat.replying = null;
  showChat();
  keepChats();
}

// A tab may store about 5 MB, which one photo can exceed. Then the text is kept without the pictures.
function keepChats() {
  const chats = [...visit.conversations.values()].filter((chat) => chat.turns.length);
  const state = (turnOf, pictures) => ({
    fields: ["prompt", "temperature", "max-tokens"].map((id) => [id, byId(id).value]),
    chats: chats.map(({ model, turns }) => [model, turns.map(turnOf)]),
    pictures,
  });
  const lost = { pictures: [], picturesLeftOut: "The pictures here were too large to keep through a reload." };
  keep(
    "chats",
    state((turn) => turn, attached),
  ) ||
    keep(
      "chats",
      state((turn) => (turn.pictures.length ? { ...turn, ...lost } : turn), []),
    ) ||
    keep("chats", null);
}

function restoreChats() {
  const { fields = [], chats = [], pictures = [] } = kept("chats") ?? {};
  for (const [id, value] of fields) byId(id).value = value;
  for (const [model, turns] of chats) {
    conversation(model).turns = turns;
    for (const turn of turns.filter((each) => !each.ended))
      finish(Object.assign(turn, { ending: "Stopped by a reload." }));
  }
  setPictures(pictures);
}

on("send", "click", send);
on("stop", "click", () => conversation().replying?.abort());
on("prompt", "keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
});
on("clear", "click", () => {
  conversation().replying?.abort();
  visit.conversations.delete(conversation().model);
  show(byId("chat-error"));
  showChat();
  keepChats();
});
addEventListener("pagehide", keepChats);
document.addEventListener("visibilitychange", () => document.hidden && keepChats());
