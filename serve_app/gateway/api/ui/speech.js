// Speech to text, from a file or the microphone.

let recorder = null;
let transcribing = new AbortController();

const speechNote = (text) => show(byId("speech-note"), text);

function transcribe(file) {
  transcribing.abort();
  const { signal } = (transcribing = new AbortController());
  const body = new FormData();
  body.append("model", byId("model").value);
  body.append("file", file);
  for (const id of ["heard", "speech-error"]) show(byId(id));
  speechNote(`Transcribing ${file.name}…`);
  const work = async () => {
    const startedAt = Date.now();
    try {
      const { text } = await read("v1/audio/transcriptions", { method: "POST", body, signal });
      show(byId("heard"), element("div", "message assistant", text.trim() || "No speech was heard."));
      speechNote(`Transcribed ${file.name} in ${((Date.now() - startedAt) / 1000).toFixed(1)} s.`);
    } catch (error) {
      if (!signal.aborted) speechNote("");
      throw error;
    }
  };
  return reporting("speech-error", work, plainly);
}

// Browsers offer the microphone only to a page on HTTPS or on this machine.
async function record() {
  if (!navigator.mediaDevices) throw new Error("The microphone needs HTTPS. Choose a file instead.");
  const own = (recorder = { stop: () => (recorder = null) }); // while the browser asks for permission
  const stream = await navigator.mediaDevices.getUserMedia({ audio: true }).catch(() => {
    recorder = null;
    throw new Error("There is no microphone, or this page may not use it. Allow it, or choose a file.");
  });
  const release = () => stream.getTracks().forEach((track) => track.stop());
  if (recorder !== own) return release();
  const made = (recorder = new MediaRecorder(stream));
  made.addEventListener("dataavailable", ({ data }) => {
    release();
    if (recorder !== made) return;
    recorder = null;
    show(byId("record"), "Record");
    transcribe(new File([data], "the recording", { type: data.type }));
  });
  made.start();
  show(byId("record"), "Stop and transcribe");
  speechNote("Recording…");
}

function forgetSpeech() {
  recorder?.stop();
  recorder = null;
  transcribing.abort();
  show(byId("record"), "Record");
  for (const id of ["heard", "speech-note", "speech-error"]) show(byId(id));
}

on("record", "click", () => (recorder ? recorder.stop() : reporting("speech-error", record)));
on("choose-audio", "click", () => byId("audio-file").click());
on("audio-file", "change", ({ target }) => {
  if (target.files.length) transcribe(target.files[0]);
  target.value = "";
});
