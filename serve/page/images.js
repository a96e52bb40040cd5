// The images that go with the next message. Each is a data: URL, so that it can be stored, shown and sent.
"use strict";

/** A larger file is scaled down to the side, which is the most that the models look at. */
const PLAIN_BYTES = 1 << 20;
const LONGEST_SIDE = 2048;
const PLAIN_TYPES = ["image/png", "image/jpeg", "image/webp"];

async function readImage(file) {
  const bitmap = await createImageBitmap(file);
  if (file.size <= PLAIN_BYTES && PLAIN_TYPES.includes(file.type)) {
    const reader = new FileReader();
    return new Promise((resolve, reject) => {
      reader.onload = () => resolve(reader.result);
      reader.onerror = reject;
      reader.readAsDataURL(file);
    });
  }
  const scale = Math.min(1, LONGEST_SIDE / Math.max(bitmap.width, bitmap.height));
  const canvas = element("canvas", { width: Math.ceil(scale * bitmap.width), height: Math.ceil(scale * bitmap.height) });
  const context = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, canvas.width, canvas.height);
  context.drawImage(bitmap, 0, 0, canvas.width, canvas.height);
  return canvas.toDataURL("image/jpeg", 0.92);
}

const thumbnail = (src, index) => element("img", { src, alt: `Image ${index + 1}`, className: "thumbnail" });

/** The images above the message box. */
class Attachments {
  images = [];

  constructor({ changed, failed }) {
    this.changed = changed;
    this.failed = failed;
    $("attach").onclick = () => $("files").click();
    $("files").onchange = () => this.#add($("files").files).then(() => ($("files").value = ""));
    $("text").onpaste = (event) => {
      // A word processor copies its text with a picture of it.
      if (!event.clipboardData.types.includes("text/plain")) this.#take(event, event.clipboardData);
    };
    document.ondragover = (event) => {
      if (event.dataTransfer.types.includes("Files")) event.preventDefault();
    };
    document.ondrop = (event) => this.#take(event, event.dataTransfer);
  }

  set(images) {
    this.images = images;
    const removal = (src, index) => {
      const onclick = () => this.set(images.toSpliced(index, 1));
      const ariaLabel = `Remove image ${index + 1}`;
      return element("button", { type: "button", title: "Remove", ariaLabel, onclick }, thumbnail(src, index));
    };
    $("attached").replaceChildren(...images.map(removal));
    this.changed();
  }

  #take(event, { files }) {
    if (files.length === 0) return;
    event.preventDefault();
    this.#add(files);
  }

  async #add(files) {
    for (const file of [...files]) {
      try {
        const image = await readImage(file);
        this.set([...this.images, image]);
      } catch {
        this.failed(`${file.name} is no image that this browser can read. Save it as PNG, JPEG or WebP.`);
      }
    }
  }
}
