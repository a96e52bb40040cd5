// Runs the Go program, and answers the page's calls one after another.
import "./built/wasm_exec.js";
import { link } from "./boot.js";
import { withModel } from "./download.js";
import { mount } from "./files.js";
import { compile, parentPort } from "./host.js";

const page = parentPort();
const wanted = new Set(); // the calls that have neither ended nor been stopped
let program;

async function startProgram() {
  const modules = await Promise.all([compile(new URL("./built/zq.wasm", import.meta.url)), compile(new URL("./kernels.wasm", import.meta.url))]);
  const go = new globalThis.Go();
  const instance = await link(go, ...modules);
  const ready = new Promise((resolve) => (globalThis.zqReady = resolve));
  const died = () =>
    setTimeout(() => {
      throw new Error("the model has stopped, most likely for lack of memory: use a smaller model or context");
    });
  go.run(instance).then(died, died);
  return ready;
}

// Waits for the messages that have come in. A timer would add 4 ms to every token.
const { port1, port2 } = new MessageChannel();
function afterMessages(resume) {
  port1.onmessage = resume;
  port2.postMessage(null);
}

const calls = {
  async load({ source, cache, options }, send) {
    const starting = startProgram();
    starting.catch(() => {}); // it is reported below
    await withModel(source, cache, send, async (blob) => {
      program = await starting;
      const path = mount(blob);
      await program.open(path, options).catch((error) => {
        throw new Error(error.message.replaceAll(path, () => (source instanceof Blob ? (source.name ?? "the model") : source)));
      });
    });
  },
  say: ({ id, text, options }, send) =>
    program.say(text, options, (piece, resume) => {
      if (piece) send(piece);
      afterMessages(() => resume(wanted.has(id)));
    }),
  logits: ({ text }) => program.logits(text),
  reset: () => program.reset(),
};

async function answer(request) {
  const { id, name } = request;
  try {
    if (wanted.has(id)) page.postMessage({ id, result: await calls[name](request, (value) => page.postMessage({ id, value })) });
  } catch (error) {
    page.postMessage({ id, error });
  }
  wanted.delete(id);
}

let queue = Promise.resolve();
page.addEventListener("message", ({ data }) => {
  if (data.name === "stop") {
    wanted.delete(data.id);
  } else {
    wanted.add(data.id);
    queue = queue.then(() => answer(data));
  }
});
