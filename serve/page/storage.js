// What outlasts a reload. It belongs to the tab, so two tabs do not overwrite each other's
// chat, and neither the chat nor the key stays behind for the computer's next user.
"use strict";

/** The version is part of the name, so that a page never reads a form that it does not know. */
const storageName = (name) => `zq.chat.1.${name}:${location.pathname}`;

function load(name, fallback) {
  try {
    return JSON.parse(sessionStorage.getItem(storageName(name))) ?? fallback;
  } catch {
    return fallback;
  }
}

/** Returns false if the browser forbids storage, or has no room. */
function store(name, value) {
  try {
    sessionStorage.setItem(storageName(name), JSON.stringify(value));
    return true;
  } catch {
    return false;
  }
}
