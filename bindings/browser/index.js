// The page's side of a model. index.d.ts says what each method does.
import { cacheName } from "./download.js";
import { startWorker } from "./host.js";

export class EdgeModel {
  #worker;
  #calls = new Map(); // by id, a function that takes the call's next message
  #lastId = 0;
  #ended = new Error("there is no model: use EdgeModel.load");

  static async load(source, { onProgress, signal, cache = true, ...options } = {}) {
    if (!(source instanceof Blob)) {
      source = String(globalThis.location ? new URL(source, globalThis.document?.baseURI ?? location.href) : source);
    }
    const model = new EdgeModel();
    model.#ended = null;
    model.#worker = startWorker((message) => model.#calls.get(message.id)?.(message), (error) => model.#end(error));
    try {
      await model.#finish({ name: "load", source, cache, options }, signal, onProgress);
    } catch (error) {
      model.close();
      throw error;
    }
    return model;
  }

  static async clearCache() {
    await globalThis.caches?.delete(cacheName);
  }

  async generate(prompt, options) {
    let text = "";
    for await (const piece of this.generate_stream(prompt, options)) text += piece;
    return text;
  }

  async *generate_stream(prompt, { signal, ...options } = {}) {
    yield* this.#call({ name: "say", text: needText(prompt), options }, signal);
  }

  async reset() {
    await this.#finish({ name: "reset" });
  }

  async logits(text) {
    return this.#finish({ name: "logits", text: needText(text) });
  }

  close() {
    this.#end(new Error("the model is closed: load it again"));
  }

  #end(error) {
    this.#ended ??= error;
    this.#worker?.terminate();
    for (const take of this.#calls.values()) take({ error: this.#ended });
  }

  // Returns a call's result, and gives what it yields to take.
  async #finish(request, signal, take) {
    for (const steps = this.#call(request, signal); ; ) {
      const { done, value } = await steps.next();
      if (done) return value;
      take?.(value);
    }
  }

  async *#call(request, signal) {
    signal?.throwIfAborted();
    if (this.#ended) throw this.#ended;
    const id = ++this.#lastId;
    const waiting = [];
    let wake;
    const take = (message) => {
      waiting.push(message);
      wake?.();
    };
    const abort = () => {
      this.#worker.postMessage({ id, name: "stop" });
      wake?.();
    };
    this.#worker.postMessage({ id, ...request });
    this.#calls.set(id, take);
    signal?.addEventListener("abort", abort);
    this.#worker.ref?.(); // in Node.js, only a busy model keeps the process alive
    try {
      for (;;) {
        if (waiting.length === 0 && !signal?.aborted) await new Promise((resolve) => (wake = resolve));
        signal?.throwIfAborted();
        const message = waiting.shift();
        if ("error" in message) throw message.error;
        if ("result" in message) return message.result;
        yield message.value;
      }
    } finally {
      abort();
      signal?.removeEventListener("abort", abort);
      this.#calls.delete(id);
      if (this.#calls.size === 0) this.#worker.unref?.();
    }
  }
}

function needText(value) {
  if (typeof value !== "string") throw new TypeError(`the text is of type ${typeof value}: give a string`);
  return value;
}
