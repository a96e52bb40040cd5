// Gets a model's bytes, through the Cache API where there is one.
import { nodeFiles } from "./host.js";

export const cacheName = "zq-models-1";

// The file and its repacked weights both lie in 4 GB of memory, and IQ types grow as they are repacked.
const limit = 1.25e9;

function checkSize(name, bytes) {
  if (bytes > limit) {
    throw new Error(`${name} has ${(bytes / 1e9).toFixed(2)} GB, and 32-bit memory holds a model of ${limit / 1e9} GB at most: use a smaller model or type`);
  }
}

const lengthOf = (response) => Number(response?.ok ? response.headers.get("Content-Length") : 0);

/** Gives use a Blob. A download is cached only once use has accepted it. */
export async function withModel(source, caching, progress, use) {
  const name = source instanceof Blob ? (source.name ?? "the model") : source;
  if (nodeFiles && typeof source === "string" && !/^https?:/i.test(source)) {
    const path = /^file:/i.test(source) ? new URL(source) : source;
    nodeFiles.accessSync(path); // its error names the file
    source = await nodeFiles.openAsBlob(path);
  }
  if (source instanceof Blob) {
    checkSize(name, source.size);
    return use(source);
  }
  // A page that is not secure has no cache, and a private window may refuse it.
  const cache = caching ? await globalThis.caches?.open(cacheName).catch(() => null) : null;
  const kept = await (await cache?.match(source))?.blob().catch(() => null);
  if (kept) {
    progress({ loaded: kept.size, total: kept.size, cached: true });
    return use(kept);
  }
  const blob = await download(source, progress);
  await use(blob);
  await cache?.put(source, new Response(blob)).catch((error) => console.warn(`zq: ${source} cannot be cached: ${error.message}`));
}

async function download(url, progress) {
  checkSize(url, lengthOf(await fetch(url, { method: "HEAD" }).catch(() => null))); // not every server takes HEAD
  const stop = new AbortController();
  try {
    const response = await fetch(url, { signal: stop.signal, cache: "no-store" });
    if (!response.ok) throw new Error(`${url} answers ${response.status}: check the address`);
    const total = lengthOf(response);
    checkSize(url, total);
    const parts = [];
    let loaded = 0;
    for (const reader = response.body.getReader(); ; ) {
      const { done, value } = await reader.read();
      if (done) return new Blob(parts);
      parts.push(value);
      checkSize(url, (loaded += value.length));
      progress({ loaded, total, cached: false });
    }
  } catch (error) {
    throw error instanceof TypeError ? new Error(`${url} cannot be downloaded (${error.message}): check the network, and that its server allows CORS`) : error;
  } finally {
    stop.abort();
  }
}
