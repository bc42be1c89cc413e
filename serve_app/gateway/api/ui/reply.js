// One turn of a chat: asking with as much of the conversation as fits, and reading the stream.
//
// A turn has the question's `text` and `pictures`, and the reply's `reasoning`, `answer` and figures.
// `leftOut` says why the model no longer gets the turn, and `picturesLeftOut` why it gets only its text.

const PICTURE_BYTES = 32 * 2 ** 20; // each request carries every earlier picture again
const CUT = "The reply was cut off, because the connection to the server was lost.";

const sentPictures = (turn) => (turn.picturesLeftOut ? [] : turn.pictures);

function messagesOf(turn) {
  const parts = sentPictures(turn).map((url) => ({ type: "image_url", image_url: { url } }));
  const text = turn.text || (parts.length ? "" : "(A picture was here.)");
  const question = { role: "user", content: parts.length ? [...parts, { type: "text", text }] : text };
  return turn.answer ? [question, { role: "assistant", content: turn.answer }] : [question];
}

// Leaves out the oldest of `earlier` until the server takes the request. They are marked only once it has.
async function requestReply(model, earlier, turn, signal) {
  const history = earlier.filter((each) => !each.leftOut).map((each) => ({ ...each, original: each }));
  const context = visit.cards.find((card) => card.id === model)?.max_model_len;
  let maxTokens = byId("max-tokens").valueAsNumber || null;
  const temperature = byId("temperature").value === "" ? null : byId("temperature").valueAsNumber;
  const sent = () => history.filter((each) => !each.leftOut);
  const dropPictures = () => {
    const oldest = sent().find((each) => sentPictures(each).length);
    return oldest && (oldest.picturesLeftOut = "The model no longer sees the pictures here: the chat has too many.");
  };
  const dropTurns = () => {
    // A limit of over half the context would push out the history to make room that is seldom used.
    if (maxTokens && (2 * maxTokens > context || !sent().length)) return !(maxTokens = null);
    const oldest = sent().slice(0, Math.ceil(sent().length / 4));
    for (const each of oldest) each.leftOut = "The model no longer sees this: the chat is longer than its context.";
    return oldest.length > 0;
  };
  while (sum([...sent(), turn].flatMap(sentPictures).map((url) => url.length)) > PICTURE_BYTES && dropPictures());
  for (;;) {
    const json = {
      model: model || null,
      messages: [...sent(), turn].flatMap(messagesOf),
      temperature,
      max_tokens: maxTokens,
      stream: true,
      stream_options: { include_usage: true, continuous_usage_stats: true }, // so that a stopped reply has a count
    };
    try {
      const response = await call("v1/chat/completions", { method: "POST", json, signal });
      for (const { original, leftOut, picturesLeftOut } of history)
        Object.assign(original, { leftOut, picturesLeftOut });
      const [turns, pictures] = [history.length - sent().length, sent().filter((each) => each.picturesLeftOut).length];
      turn.remark = turns
        ? `To fit the context, ${counted(turns, "earlier exchange")} had to be left out.`
        : pictures
          ? "The oldest pictures were left out."
          : "";
      return response;
    } catch (error) {
      const tooLarge = error.status === 413 || /images.* and the limit is/.test(error.message);
      if (!(error.code === "context_length_exceeded" ? dropTurns() : tooLarge && dropPictures())) throw error;
    }
  }
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error(CUT);
    const lines = (pending + value).split("\n");
    pending = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw Object.assign(new Error(), chunk.error);
      yield chunk;
    }
  }
}

async function readReply(response, turn, changed) {
  for await (const { choices, usage } of chunksOf(response)) {
    const { content, reasoning_content } = choices[0]?.delta ?? {};
    if (content || reasoning_content) {
      turn.heardAt = Date.now();
      turn.firstTokenMs ??= turn.heardAt - turn.sentAt;
      turn.answer += content ?? "";
      turn.reasoning += reasoning_content ?? "";
    }
    turn.atLimit ||= choices[0]?.finish_reason === "length";
    turn.tokens = usage?.completion_tokens ?? turn.tokens;
    changed();
  }
}

// As far as this key can know. `hasBegun` is whether any text has come.
function whyWaiting(name, hasBegun) {
  if (visit.trouble) return "Waiting: the server is not answering.";
  const model = statusOf(name);
  if (model && !inState(model, "running")) {
    const download = model.replicas.find((replica) => replica.download)?.download;
    if (download) return `Waiting for a replica to start. It is ${downloaded(download)}.`;
    if (inState(model, "asleep", "waking")) return "Waiting for the model to wake.";
    return hasBegun
      ? "The replica has stopped answering. The reply will go on when one is ready."
      : "Waiting for a replica to start.";
  }
  if (model?.queued) return `Waiting for room on a replica, with ${counted(model.queued, "request")} in the queue.`;
  if (hasBegun) return "The reply has paused. Its replica may have frozen, and then another takes over.";
  const isAwake = model || visit.cards.find((card) => card.id === name)?.awake !== false;
  return isAwake
    ? "Waiting: the model is busy, or still reading the message."
    : "Waiting for the model to wake or start.";
}
