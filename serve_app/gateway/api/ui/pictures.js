// Pictures that are chosen, pasted or dropped into the chat, until they are sent. Each goes as its own file.

const PICTURE_TYPES = ["png", "jpeg", "webp", "gif", "avif", "bmp"].map((format) => `image/${format}`);

let attached = []; // data URLs
let reading = Promise.resolve(); // until every file so far has been read

const picture = (src) => element("img", { src, alt: "An attached picture" });

function setPictures(urls) {
  attached = urls;
  const thumbnails = urls.map((url, place) => {
    const button = element("button", { "aria-label": `Remove picture ${place + 1}` }, picture(url));
    button.addEventListener("click", () => (setPictures(attached.toSpliced(place, 1)), byId("prompt").focus()));
    return button;
  });
  byId("attached").replaceChildren(...thumbnails);
}

// Null for a file that is no picture, whatever its name says.
async function readPicture(file) {
  if (!PICTURE_TYPES.includes(file.type)) return null;
  const reader = new FileReader();
  reader.readAsDataURL(file);
  await new Promise((resolve) => reader.addEventListener("loadend", resolve));
  const image = picture(reader.result ?? "");
  return image.decode().then(
    () => reader.result,
    () => null,
  );
}

function attach(files) {
  const own = visit;
  reading = reading.then(async () => {
    const urls = await Promise.all(files.map(readPicture));
    if (own !== visit) return;
    setPictures([...attached, ...urls.filter(Boolean)]);
    const refused = files.filter((_, place) => !urls[place]).map((file) => file.name);
    show(
      byId("chat-error"),
      refused.length > 0 &&
        `Not attached: ${refused.join(", ")}. The chat takes only pictures, as PNG, JPEG, WebP, GIF, AVIF or BMP.`,
    );
  });
}

byId("picture-files").accept = PICTURE_TYPES.join();
on("attach", "click", () => byId("picture-files").click());
on("picture-files", "change", ({ target }) => {
  attach([...target.files]);
  target.value = "";
});
on("prompt", "paste", (event) => {
  // A spreadsheet copies its cells both as text and as a picture of them.
  const { files, types } = event.clipboardData;
  if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
  event.preventDefault();
  attach([...files]);
});
