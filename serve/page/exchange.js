// An exchange is a message and its answer. It is plain data, so that it can be stored.
"use strict";

/** What is said under an answer in each state. In the states that lack a text, the exchange has its own. */
const NOTES = {
  waiting: { tone: "waiting", text: "Waiting for the model…" },
  streaming: null,
  done: null,
  empty: { tone: "warning", text: "The model ended its turn without an answer." },
  cut: { tone: "warning", text: "This answer is cut off: the model has no room for more. Start a new chat to go on." },
  stopped: { tone: "warning", text: "You stopped this answer." },
  interrupted: { tone: "warning", text: "This answer was interrupted when the page was left." },
  key: { tone: "error" },
  refused: { tone: "error" },
  failed: { tone: "error" },
};

function newExchange(question, images, model) {
  return { question, images, model, answer: "", reasoning: "", state: "waiting", problem: "", statistics: "" };
}

const isUnderWay = (exchange) => exchange.state === "waiting" || exchange.state === "streaming";

/**
 * Returns the messages for the model. One that the server refused is left out, since it would be refused
 * for ever. One without an answer joins the next, because many templates want the roles to alternate.
 */
function messagesOf(exchanges) {
  const messages = [];
  for (const { question, images = [], answer } of exchanges.filter(({ state }) => state !== "refused")) {
    if (messages.at(-1)?.role === "user") {
      messages.at(-1).content += `\n\n${question}`;
    } else {
      messages.push({ role: "user", content: question, images: [] });
    }
    messages.at(-1).images.push(...images);
    if (answer.trim()) messages.push({ role: "assistant", content: answer });
  }
  return messages.map(({ role, content, images = [] }) => {
    const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
    return { role, content: parts.length > 0 ? [...parts, { type: "text", text: content }] : content };
  });
}

/** Fills an exchange from the chunks of its answer, and calls changed after each. */
async function receive(exchange, chunks, changed) {
  let firstTokenAt;
  let finishReason;
  for await (const { choices, usage } of chunks) {
    const { delta, finish_reason } = choices[0] ?? {};
    exchange.reasoning += delta?.reasoning_content ?? "";
    exchange.answer += delta?.content ?? "";
    finishReason ??= finish_reason;
    if (exchange.reasoning || exchange.answer) {
      exchange.state = "streaming";
      firstTokenAt ??= performance.now();
    }
    if (usage) exchange.statistics = describeUsage(usage, performance.now() - firstTokenAt);
    changed();
  }
  if (finishReason === "length") {
    exchange.state = "cut";
  } else {
    exchange.state = exchange.answer.trim() ? "done" : "empty";
  }
}

function describeUsage(usage, milliseconds) {
  const parts = [`${usage.completion_tokens} tokens`];
  // An answer that arrives all at once has no rate to measure.
  if (milliseconds > 100) parts.push(`${((1000 * (usage.completion_tokens - 1)) / milliseconds).toFixed(1)} a second`);
  parts.push(`${usage.prompt_tokens_details?.cached_tokens ?? 0} of ${usage.prompt_tokens} prompt tokens cached`);
  return parts.join(" · ");
}

/** An exchange on the screen. */
class ExchangeView {
  #frame = 0;

  constructor(exchange, { retry, edit }) {
    this.exchange = exchange;
    this.section = $("exchange").content.firstElementChild.cloneNode(true);
    this.answer = new MarkdownView(this.#part(".answer"));
    this.reasoning = new MarkdownView(this.#part(".reasoning"));
    this.#part(".user").append(...(exchange.images ?? []).map(thumbnail), exchange.question);
    this.#part(".retry").onclick = retry;
    this.#part(".edit").onclick = edit;
    copyOnClick(this.#part(".copy"), () => exchange.answer);
    this.update();
  }

  #part(selector) {
    return this.section.querySelector(selector);
  }

  /** Updates at most once a frame, however fast tokens arrive. */
  updateSoon() {
    this.#frame ||= requestAnimationFrame(() => this.update());
  }

  update() {
    cancelAnimationFrame(this.#frame);
    this.#frame = 0;
    const { answer, reasoning, state, problem, model, statistics } = this.exchange;
    this.answer.show(answer);
    this.reasoning.show(reasoning);
    this.#part("details").hidden = !reasoning.trim();
    this.#part(".assistant").setAttribute("aria-busy", isUnderWay(this.exchange));
    this.#part(".copy").hidden = !answer;
    this.#part(".statistics").textContent = statistics && [model, statistics].filter(Boolean).join(" · ");

    const note = this.#part(".note");
    note.hidden = !NOTES[state];
    note.className = `note ${NOTES[state]?.tone ?? ""}`;
    note.textContent = NOTES[state]?.text ?? problem;
  }
}
