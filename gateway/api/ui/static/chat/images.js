// The images that wait beside the message box, chosen or pasted.

import { byId, el, onClick, patch, smallButton } from "../shared/dom.js";
import { showFailure } from "../shared/toast.js";

const LONGEST_SIDE = 2048; // pixels; a phone's photo has more than a model looks at

export const thumbnail = (url, place) => el("img", { src: url, alt: `Image ${place + 1}`, class: "thumbnail" });

export function attachments() {
  const [list, input, button] = ["attached", "image-files", "attach"].map(byId);
  let images = [];

  function set(urls) {
    images = urls;
    const remove = (place) => smallButton("✕", { "aria-label": `Remove image ${place + 1}`, "data-image": place });
    patch(list, images.map((url, place) => el("li", {}, thumbnail(url, place), remove(place))));
  }

  async function add(files) {
    for (const file of files) {
      const url = await encode(file).catch(() => null);
      if (url) set([...images, url]);
      else showFailure("That is no image that this browser can read", file.name, () => true);
    }
    input.value = "";
  }

  button.addEventListener("click", () => input.click());
  input.addEventListener("change", () => add([...input.files]));
  byId("message").addEventListener("paste", ({ clipboardData }) => button.hidden || add([...clipboardData.files]));
  onClick("[data-image]", undefined, ({ dataset }) => {
    set(images.toSpliced(dataset.image, 1));
    byId("message").focus();
  });

  return { get: () => images, clear: () => set([]) };
}

/** As PNG or JPEG, and upright: llama.cpp reads few formats, and no camera's note of rotation. */
async function encode(file) {
  const image = await createImageBitmap(file);
  const scale = Math.min(LONGEST_SIDE / Math.max(image.width, image.height), 1);
  const canvas = el("canvas", { width: Math.ceil(image.width * scale), height: Math.ceil(image.height * scale) });
  const context = canvas.getContext("2d");
  context.fillStyle = "white";
  context.fillRect(0, 0, canvas.width, canvas.height);
  context.drawImage(image, 0, 0, canvas.width, canvas.height);
  return canvas.toDataURL(file.type === "image/png" ? file.type : "image/jpeg");
}
