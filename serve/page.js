"use strict";
const $ = (id) => document.getElementById(id);
let messages = [];
let running = null; // the AbortController of the answer under way

// All text goes in as text nodes, so nothing that a model writes is markup.
function add(parent, tag, text = "") {
  const element = parent.appendChild(document.createElement(tag));
  element.textContent = text;
  return element;
}

async function call(path, options = {}) {
  const response = await fetch(path, { ...options, headers: { Authorization: `Bearer ${$("key").value}` } });
  if (response.status === 401) $("keying").hidden = false;
  if (!response.ok) throw new Error((await response.json()).error.message);
  $("problem").textContent = "";
  return response;
}

function complain(error) {
  if (error.name !== "AbortError") $("problem").textContent = error.message;
}

async function listModels() {
  const { data } = await (await call("v1/models")).json();
  $("model").replaceChildren(...data.map(({ id }) => new Option(id)));
}

async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read()).done; ) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const line of lines) if (line.startsWith("data: {")) yield JSON.parse(line.slice(6));
  }
}

async function answer(response, turn) {
  const article = add($("log"), "article");
  const thoughts = add(article, "details");
  const content = add(article, "p");
  add(thoughts, "summary", "Reasoning");
  const reasoning = add(thoughts, "p");
  thoughts.hidden = true;
  let first;
  for await (const { error, choices, usage } of chunks(response)) {
    if (error) throw new Error(error.message);
    const follows = $("log").scrollHeight - $("log").scrollTop - $("log").clientHeight < 60;
    const delta = choices[0]?.delta ?? {};
    first ??= performance.now();
    if (delta.reasoning_content) thoughts.hidden = false;
    reasoning.append(delta.reasoning_content ?? "");
    content.append(delta.content ?? "");
    turn.content += delta.content ?? "";
    if (usage) {
      const rate = (1000 * (usage.completion_tokens - 1)) / Math.max(1, performance.now() - first);
      const cached = `${usage.prompt_tokens_details.cached_tokens} of ${usage.prompt_tokens} prompt tokens cached`;
      add(article, "small", `${usage.completion_tokens} tokens, ${rate.toFixed(1)} a second; ${cached}`);
    }
    if (follows) $("log").scrollTop = $("log").scrollHeight;
  }
}

async function send(text) {
  const asked = [...messages, { role: "user", content: text }];
  const body = JSON.stringify({ model: $("model").value, messages: asked, stream: true, stream_options: { include_usage: true } });
  const response = await call("v1/chat/completions", { method: "POST", body, signal: running.signal });
  const turn = { role: "assistant", content: "" };
  messages = [...asked, turn];
  $("text").value = "";
  const article = add($("log"), "article");
  article.className = "user";
  add(article, "p", text).scrollIntoView();
  await answer(response, turn);
}

$("form").onsubmit = async (event) => {
  event.preventDefault();
  if (running) return running.abort();
  if (!$("text").value.trim()) return;
  running = new AbortController();
  $("send").textContent = "Stop";
  await send($("text").value).catch(complain);
  running = null;
  $("send").textContent = "Send";
};
$("text").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) $("form").requestSubmit();
};
document.onkeydown = (event) => {
  if (event.key === "Escape") running?.abort();
};
$("clear").onclick = () => {
  running?.abort();
  messages = [];
  $("log").replaceChildren();
  $("text").focus();
};
$("key").onchange = () => listModels().catch(complain);
listModels().catch(complain);
