// The playground: one conversation, streamed from /v1/chat/completions.

let conversation = [];
let replying = null; // the AbortController of the reply that is streaming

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

function requestReply(messages, signal) {
  const body = {
    model: chosenModel()?.name,
    messages,
    temperature: byId("temperature").valueAsNumber,
    max_tokens: byId("max-tokens").valueAsNumber || null,
    stream: true,
    stream_options: { include_usage: true },
  };
  const headers = { "Content-Type": "application/json" };
  return call("v1/chat/completions", { method: "POST", headers, body: JSON.stringify(body), signal });
}

async function converse(content, signal) {
  const turns = conversation; // Clear replaces the list, and a late reply must not join the new one
  const question = { role: "user", content };
  const reasoning = element("div", "reasoning", "");
  const answer = element("div", "answer", "");
  const note = element("small", "", "Waiting for the first token…");
  const reply = element("div", "message assistant", reasoning, answer, note);
  byId("messages").append(element("div", "message user", content), reply);
  byId("transcript").scrollTop = 0; // its end, as the list is laid out in reverse

  const sentAt = performance.now();
  let firstTokenMs = null;
  let finish = null;
  try {
    for await (const { choices, usage } of chunksOf(await requestReply([...turns, question], signal))) {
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
  if (replying) return replying.abort();
  const content = byId("prompt").value.trim();
  if (!content) return;
  byId("prompt").value = "";
  byId("send").textContent = "Stop";
  replying = new AbortController();
  await converse(content, replying.signal);
  replying = null;
  byId("send").textContent = "Send";
});

byId("prompt").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!replying) byId("chat").requestSubmit();
});

byId("clear").addEventListener("click", () => {
  replying?.abort();
  conversation = [];
  byId("messages").replaceChildren();
});
