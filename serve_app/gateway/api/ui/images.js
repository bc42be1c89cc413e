// Images that are pasted or dropped into the playground, until they are sent. Each goes as its own file.

// For each thumbnail, the promise of its data URL.
const attached = new Map();

const picture = (src) => Object.assign(element("img", ""), { src, alt: "An attached image" });

function attach(file) {
  const thumbnail = Object.assign(element("button", ""), { type: "button", ariaLabel: "Remove the image" });
  const remove = () => attached.delete(thumbnail) && thumbnail.remove();
  thumbnail.addEventListener("click", remove);
  byId("attached").append(thumbnail);
  const reader = new FileReader();
  const read = new Promise((resolve) => reader.addEventListener("loadend", () => resolve(reader.result)));
  reader.readAsDataURL(file);
  attached.set(thumbnail, read);
  read.then((url) => (url ? thumbnail.append(picture(url)) : remove()));
}

async function takeImages() {
  const reads = [...attached.values()];
  attached.clear();
  byId("attached").replaceChildren();
  return (await Promise.all(reads)).filter(Boolean);
}

byId("prompt").addEventListener("paste", (event) => {
  // A spreadsheet copies its cells both as text and as a picture of them.
  const { files, types } = event.clipboardData;
  if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
  event.preventDefault();
  [...files].forEach(attach);
});

byId("chat").addEventListener("dragover", (event) => {
  if (event.dataTransfer.types.includes("Files")) event.preventDefault();
});

byId("chat").addEventListener("drop", (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  [...event.dataTransfer.files].forEach(attach);
});
