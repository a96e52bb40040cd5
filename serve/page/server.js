// Requests to the server, and their failures in words for a person.
"use strict";

/** The server shows a sign of life every 10 s of a stream, so one that is silent for this long is lost. */
const SILENCE_MS = 60_000;

const UNREACHABLE = "The server cannot be reached. Check that zq serve is running, and try again.";
const DROPPED = "The connection to the server was lost before the answer was finished.";

/** Its kind is "key", "refused" for a request that would fail again, or "failed" for one that may not. */
class ServerError extends Error {
  constructor(kind, message) {
    super(message);
    this.kind = kind;
  }
}

async function request(path, key, options = {}) {
  const headers = { "Content-Type": "application/json" };
  // A header holds bytes, and the server compares those of UTF-8.
  if (key) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  let response;
  try {
    response = await fetch(path, { ...options, headers, cache: "no-store" });
  } catch {
    throw new ServerError("failed", UNREACHABLE);
  }
  if (response.ok) return response;
  // A proxy's error is no JSON.
  const body = await response.json().catch(() => null);
  throw explain(response.status, body?.error);
}

function explain(status, error) {
  if (status === 401) return new ServerError("key", "The server needs its API key. Enter it above, and try again.");
  if (status === 413 || error?.code === "context_length_exceeded") {
    return new ServerError("refused", "This is more than the model can read. Shorten the message, or start a new chat.");
  }
  if (status === 429) return new ServerError("failed", "The server is busy. Try again in a moment.");
  if (!error?.message) return new ServerError("failed", `${UNREACHABLE} (HTTP ${status})`);
  return new ServerError(status === 400 ? "refused" : "failed", `The server could not answer: ${error.message}.`);
}

/** Returns the names of the models that can chat. */
async function listChatModels(key) {
  const response = await request("v1/models", key);
  const body = await response.json().catch(() => null);
  if (!Array.isArray(body?.data)) throw new ServerError("failed", UNREACHABLE);
  return body.data.filter(({ task }) => task !== "embed" && task !== "rank").map(({ id }) => id);
}

/** Yields the chunks of an answer. It throws unless the server says that the answer has ended. */
async function* streamAnswer(model, messages, key, signal) {
  const body = JSON.stringify({ model, messages, stream: true, stream_options: { include_usage: true } });
  const response = await request("v1/chat/completions", key, { method: "POST", body, signal });
  let finished = false;
  for await (const line of linesOf(response)) {
    if (!line.startsWith("data: {")) continue;
    const chunk = JSON.parse(line.slice("data: ".length));
    if (chunk.error) throw new ServerError("failed", `The answer broke off: ${chunk.error.message}.`);
    if (chunk.choices[0]?.finish_reason) finished = true;
    yield chunk;
  }
  if (!finished) throw new ServerError("failed", DROPPED);
}

/** Yields whole lines until the body ends, breaks or falls silent. */
async function* linesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const close = () => reader.cancel().catch(() => {}); // it may have failed already
  let rest = "";
  try {
    for (;;) {
      const watchdog = setTimeout(close, SILENCE_MS);
      const { done, value } = await reader.read().catch(() => ({ done: true }));
      clearTimeout(watchdog);
      if (done) return;
      const lines = (rest + value).split("\n");
      rest = lines.pop();
      yield* lines;
    }
  } finally {
    close();
  }
}
