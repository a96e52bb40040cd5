// What differs between a browser and Node.js. Node's modules are not imported, so that bundlers leave them alone.
const builtin = (name) => globalThis.process?.getBuiltinModule?.(name);

export const nodeFiles = builtin("node:fs");

export function startWorker(onMessage, onError) {
  const threads = builtin("node:worker_threads");
  if (threads) {
    return new threads.Worker(new URL("./worker.js", import.meta.url), { execArgv: [] }).on("message", onMessage).on("error", onError);
  }
  const worker = new Worker(new URL("./worker.js", import.meta.url), { type: "module" });
  worker.onmessage = (event) => onMessage(event.data);
  worker.onerror = (event) => onError(new Error(`the worker failed: ${event.message ?? "serve this package from the page's own origin"}`));
  return worker;
}

/** Returns a worker's link to the page. */
export const parentPort = () => builtin("node:worker_threads")?.parentPort ?? globalThis;

export async function compile(url) {
  if (url.protocol === "file:") return WebAssembly.compile(nodeFiles.readFileSync(url));
  const response = await fetch(url);
  if (!response.ok) throw new Error(`${url} answers ${response.status}: serve all of this package's files`);
  return WebAssembly.compile(await response.arrayBuffer());
}
