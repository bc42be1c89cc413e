// The playground: a conversation for each model, streamed from /v1/chat/completions.

const conversations = new Map();

// `replying` is the AbortController of the reply that is streaming.
function conversation() {
  const model = byId("model").value;
  if (!conversations.has(model)) {
    conversations.set(model, { model, turns: [], view: element("div", ""), replying: null });
  }
  return conversations.get(model);
}

function showConversation() {
  const { view, replying } = conversation();
  if (view.parentNode === null) byId("messages").replaceChildren(view);
  byId("send").textContent = replying ? "Stop" : "Send";
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (;;) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection ended before the reply did.");
    const lines = (pending + value).split("\n");
    pending = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

function requestReply(model, messages, signal) {
  const body = {
    model: model || null,
    messages,
    temperature: byId("temperature").valueAsNumber,
    max_tokens: byId("max-tokens").valueAsNumber || null,
    stream: true,
    stream_options: { include_usage: true },
  };
  const headers = { "Content-Type": "application/json" };
  return call("v1/chat/completions", { method: "POST", headers, body: JSON.stringify(body), signal });
}

async function converse({ model, turns, view, replying: { signal } }, text, images) {
  const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  const question = { role: "user", content: parts.length ? [...parts, { type: "text", text }] : text };
  const reasoning = element("div", "reasoning", "");
  const answer = element("div", "answer", "");
  const note = element("small", "", "Waiting for the first token…");
  const reply = element("div", "message assistant", reasoning, answer, note);
  view.append(element("div", "message user", ...images.map(picture), text), reply);
  byId("transcript").scrollTop = 0; // its end, as the list is laid out in reverse

  const sentAt = performance.now();
  let firstTokenMs = null;
  let finish = null;
  try {
    const response = await requestReply(model, [...turns, question], signal);
    for await (const { choices, usage } of chunksOf(response)) {
      const delta = choices[0]?.delta ?? {};
      finish = choices[0]?.finish_reason ?? finish;
      if (delta.content || delta.reasoning_content) {
        firstTokenMs ??= performance.now() - sentAt;
        reasoning.firstChild.appendData(delta.reasoning_content ?? "");
        answer.firstChild.appendData(delta.content ?? "");
        note.firstChild.data = `first token in ${Math.round(firstTokenMs)} ms`;
      }
      if (usage) {
        const length = counted(usage.completion_tokens, "token") + (finish === "length" ? " (the limit)" : "");
        note.textContent = firstTokenMs === null ? length : `${length}, ${note.textContent}`;
      }
    }
  } catch (error) {
    note.replaceChildren(signal.aborted ? "Stopped." : element("span", "red", error.message));
  }
  if (answer.textContent) turns.push(question, { role: "assistant", content: answer.textContent });
}

byId("chat").addEventListener("submit", async (event) => {
  event.preventDefault();
  const chat = conversation();
  if (chat.replying) return chat.replying.abort();
  const text = byId("prompt").value.trim();
  if (!text && !attached.size) return;
  byId("prompt").value = "";
  chat.replying = new AbortController();
  showConversation();
  await converse(chat, text, await takeImages());
  chat.replying = null;
  showConversation();
});

byId("prompt").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!conversation().replying) byId("chat").requestSubmit();
});

byId("clear").addEventListener("click", () => {
  conversation().replying?.abort();
  conversations.delete(conversation().model);
  takeImages();
  showConversation();
});

// What was typed before the list of models came went to the first of them.
function offerModels(names) {
  const chosen = byId("model").value;
  byId("model").replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen)));
  if (conversations.has("")) {
    conversations.set(names[0], Object.assign(conversations.get(""), { model: names[0] }));
    conversations.delete("");
  }
  showConversation();
}

byId("model").addEventListener("change", showConversation);
