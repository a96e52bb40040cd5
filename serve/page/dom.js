// The page's scripts share one scope, and each may use those before it in index.html.
// None parses text as HTML: all text goes in as text nodes, so it cannot become markup.
"use strict";

const $ = (id) => document.getElementById(id);

/** Makes an element. Its children are nodes, strings, or arrays of either. */
function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  for (const child of children.flat()) made.append(child);
  return made;
}

/** Makes a button copy a text, and say so for a moment. */
function copyOnClick(button, getText) {
  button.onclick = async () => {
    button.textContent = (await copy(getText())) ? "Copied" : "Not copied";
    button.focus();
    setTimeout(() => (button.textContent = "Copy"), 1500);
  };
  return button;
}

async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // A page from another machine over plain HTTP has no clipboard API.
    const holder = document.body.appendChild(element("textarea", { value: text }));
    holder.select();
    const copied = document.execCommand("copy");
    holder.remove();
    return copied;
  }
}
