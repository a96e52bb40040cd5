// The conversation, and the controls around it.
"use strict";

let views = [];
/** The AbortController of the answer under way, or null. */
let running = null;
let key = load("key", "");
/** What the user picked. It is kept while the list is empty or lacks it. */
let chosenModel = load("model", "");
/** The exchanges that "New chat" last removed. */
let cleared = [];

const attachments = new Attachments({ changed: updateControls, failed: (message) => showProblem(message, false) });

const exchanges = () => views.map((view) => view.exchange);

// The conversation

function append(exchange) {
  const view = new ExchangeView(exchange, { retry, edit });
  views.push(view);
  $("log").append(view.section);
  return view;
}

function removeLast() {
  const view = views.pop();
  view.section.remove();
  return view.exchange;
}

function saveChat() {
  const saved = store("exchanges", exchanges());
  if (!saved && views.length > 0) showProblem("The browser cannot store this chat, so a reload would lose it.", false);
}

/** Shows the message at once, so that nothing is left to clear when the model has loaded. */
async function ask({ question, images = [] }) {
  const view = append(newExchange(question, images, $("model").value));
  const { exchange } = view;
  const controller = new AbortController();
  running = controller;
  cleared = [];
  updateControls();
  follow();
  saveChat();
  try {
    const chunks = streamAnswer(exchange.model, messagesOf(exchanges()), key, controller.signal);
    await receive(exchange, chunks, () => view.updateSoon());
  } catch (error) {
    if (controller.signal.aborted) {
      exchange.state = controller.signal.reason;
    } else {
      exchange.state = error instanceof ServerError ? error.kind : "failed";
      exchange.problem = error instanceof ServerError ? error.message : "The server's answer could not be read.";
    }
  }
  view.update();
  if (running === controller) running = null;
  updateControls();
  saveChat();
  if (exchange.state === "key") askForKey();
  if (exchange.answer && $("model").length === 0) refreshModels();
}

/** Ends the answer under way, which is left in the given state. */
function abort(state) {
  if (!running) return;
  views.at(-1).exchange.state = state;
  running.abort(state);
  running = null;
}

function retry() {
  if (!running) ask(removeLast());
}

/** Takes the last message back into the box, in front of whatever is being written there. */
function edit() {
  if (running) return;
  const { question, images = [] } = removeLast();
  attachments.set([...images, ...attachments.images]);
  setDraft([question, $("text").value].filter(Boolean).join("\n\n"));
  saveChat();
  $("text").focus();
}

function replaceChat(replacement) {
  abort("stopped");
  const replaced = exchanges();
  if (replaced.length > 0 || replacement.length > 0) cleared = replaced;
  views = [];
  $("log").replaceChildren();
  replacement.forEach(append);
  updateControls();
  follow();
  saveChat();
}

$("clear").onclick = () => {
  replaceChat([]);
  $("text").focus();
};
$("undo").onclick = () => replaceChat(cleared);

// The message being written

const hasDraft = () => $("text").value.trim() !== "" || attachments.images.length > 0;

function updateControls() {
  $("send").disabled = running !== null || !hasDraft();
  $("stop").hidden = running === null;
  $("undo").hidden = cleared.length === 0;
}

function setDraft(text) {
  $("text").value = text;
  draftChanged();
}

function draftChanged() {
  const box = $("text");
  box.style.height = "auto";
  box.style.height = `${box.scrollHeight}px`;
  store("draft", box.value);
  updateControls();
}

$("text").oninput = draftChanged;
$("text").onkeydown = (event) => {
  // A phone's keyboard has no Shift+Enter, so there Enter starts a line. Safari marks composition only by the code.
  const isComposing = event.isComposing || event.keyCode === 229;
  if (event.key !== "Enter" || event.shiftKey || isComposing || matchMedia("(pointer: coarse)").matches) return;
  event.preventDefault();
  $("form").requestSubmit();
};
$("form").onsubmit = (event) => {
  event.preventDefault();
  if (running || !hasDraft()) return;
  const message = { question: $("text").value, images: attachments.images };
  attachments.set([]);
  setDraft("");
  $("text").focus();
  ask(message);
};
$("stop").onclick = () => {
  abort("stopped");
  $("text").focus();
};
document.onkeydown = (event) => {
  if (event.key === "Escape" && !event.isComposing) abort("stopped");
};

// Scrolling: the end stays in view until the reader scrolls away from it.

let following = true;
let lastScrollTop = 0;

function follow() {
  following = true;
  $("latest").hidden = true;
  $("scroller").scrollTop = $("scroller").scrollHeight;
  lastScrollTop = $("scroller").scrollTop;
}

/** The answer may have grown since the last scroll, so only a move upwards ends following. */
function noteScroll() {
  const { scrollTop, scrollHeight, clientHeight } = $("scroller");
  if (scrollHeight - scrollTop - clientHeight < 8) {
    following = true;
  } else if (scrollTop < lastScrollTop) {
    following = false;
  }
  lastScrollTop = scrollTop;
  $("latest").hidden = following;
}

$("scroller").onscroll = noteScroll;
$("latest").onclick = follow;
const resizes = new ResizeObserver(() => {
  if (following) follow();
});
resizes.observe($("log"));
resizes.observe($("scroller"));

// The models and the key

function showProblem(message, canReconnect) {
  $("problem-message").textContent = message;
  $("reconnect").hidden = !canReconnect;
  $("problem").hidden = false;
}

function showKeyForm(message) {
  $("key-message").textContent = message;
  $("keying").hidden = false;
  $("key").focus();
  $("key").select();
}

function askForKey() {
  if (key) {
    showKeyForm("That key was not accepted. Check it, and try again.");
  } else {
    showKeyForm("This server asks for a key. Whoever runs it can give you one.");
  }
}

/** Returns whether the server answered. */
async function refreshModels() {
  let names;
  try {
    names = await listChatModels(key);
  } catch (error) {
    $("problem").hidden = true;
    if (error.kind === "key") {
      askForKey();
    } else {
      showProblem(error.message, true);
    }
    return false;
  }
  $("model").replaceChildren(...names.map((name) => new Option(name, name, false, name === chosenModel)));
  $("problem").hidden = true;
  $("keying").hidden = true;
  $("change-key").hidden = key === "";
  if (names.length === 0) showProblem("This server has no model that can chat.", true);
  return true;
}

$("model").onchange = () => {
  chosenModel = $("model").value;
  store("model", chosenModel);
};
$("reconnect").onclick = refreshModels;
$("change-key").onclick = () => showKeyForm("Enter another key for this server.");
$("keying").onsubmit = async (event) => {
  event.preventDefault();
  key = $("key").value.trim();
  store("key", key);
  const accepted = await refreshModels();
  if (!accepted) return;
  $("text").focus();
  if (views.at(-1)?.exchange.state === "key") retry();
};

// Leaving and coming back

// A tab in the background may be discarded without any further event.
document.onvisibilitychange = saveChat;
window.onpagehide = () => {
  abort("interrupted");
  saveChat();
};

for (const exchange of load("exchanges", [])) {
  append(isUnderWay(exchange) ? { ...exchange, state: "interrupted" } : exchange);
}
$("key").value = key;
setDraft(load("draft", ""));
refreshModels();
