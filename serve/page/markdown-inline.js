// Markdown within a paragraph: code, emphasis and links. HTML is shown as it is written.
"use strict";

/** Emphasis, lists and quotes that nest deeper than this are shown as text. */
const MAX_NESTING = 16;

// Every repetition that can fail is bounded, so that no text takes quadratic time.
const ADDRESS = String.raw`(?:[^\s()]|\([^\s()]{0,200}\)){1,2000}`;
const INLINE_TOKEN = [
  String.raw`\\(?<escaped>[!-\/:-@\[-\x60{-~])`,
  String.raw`(?<ticks>\x60+)`,
  String.raw`!?\[(?<label>[^\[\]\n]{0,500})\]\((?<target>${ADDRESS})(?: "[^"\n]{0,200}")?\)`,
  String.raw`<(?<bracketed>https?:\/\/[^\s<>]{1,2000})>`,
  String.raw`(?<bare>\bhttps?:\/\/(?:[^\s<>()\x60*]|\([^\s<>()]{0,200}\)){1,2000}(?<![.,;:!?'"\]_~]))`,
  String.raw`(?<delimiter>\*+|_+|~~)`,
].join("|");

/** Returns the nodes of a text. Within a link's label, addresses stay text. */
function renderInline(text, inLink = false) {
  const nodes = [];
  const openers = [];
  const ticksUnclosed = new Set();
  const pattern = new RegExp(INLINE_TOKEN, "g");
  let position = 0;
  for (let match = pattern.exec(text); match; match = pattern.exec(text)) {
    nodes.push(text.slice(position, match.index));
    const { escaped, ticks, label, target, bracketed, bare, delimiter } = match.groups;
    if (escaped) {
      nodes.push(escaped);
    } else if (ticks) {
      const end = ticksUnclosed.has(ticks) ? -1 : closingTicks(text, ticks, pattern.lastIndex);
      if (end < 0) {
        ticksUnclosed.add(ticks);
        nodes.push(ticks);
      } else {
        nodes.push(element("code", {}, text.slice(pattern.lastIndex, end).replace(/^ (.+) $/s, "$1")));
        pattern.lastIndex = end + ticks.length;
      }
    } else if (delimiter) {
      addDelimiter(nodes, openers, delimiter, text[match.index - 1] ?? " ", text[pattern.lastIndex] ?? " ");
    } else {
      const address = target ?? bracketed ?? bare;
      nodes.push((!inLink && link(address, label)) || match[0]);
    }
    position = pattern.lastIndex;
  }
  nodes.push(text.slice(position));
  return nodes;
}

/** Finds the next run of exactly so many backticks, or -1. */
function closingTicks(text, ticks, from) {
  const runs = /`+/g;
  runs.lastIndex = from;
  for (let run = runs.exec(text); run; run = runs.exec(text)) {
    if (run[0] === ticks) return run.index;
  }
  return -1;
}

/**
 * Returns a link, or null for an address that is not of the web or of mail. An image becomes
 * a link too, because loading it would tell its host what the model put into its address.
 */
function link(address, label) {
  if (!/^(https?:\/\/|mailto:)/i.test(address)) return null;
  const properties = { href: address, title: address, target: "_blank", rel: "noopener noreferrer" };
  return element("a", properties, label ? renderInline(label, true) : address);
}

/** Closes emphasis with a run of *, _ or ~, and keeps the rest of the run as text that may open some. */
function addDelimiter(nodes, openers, run, before, after) {
  const mark = run[0];
  const isWord = (letter) => /[\p{L}\p{N}]/u.test(letter);
  // An underscore within a word, as in snake_case, is part of it. So is a star between digits.
  const isPlain = (mark === "_" && isWord(before) && isWord(after)) || /^\d\d$/.test(before + after);
  const canOpen = !isPlain && /\S/.test(after) && !(mark === "_" && isWord(before));
  const canClose = !isPlain && /\S/.test(before) && !(mark === "_" && isWord(after));
  let left = run.length;
  while (canClose && left > 0 && run.length <= 3) {
    const depth = openers.findLastIndex((opener) => opener.mark === mark);
    if (depth < 0) break;
    const opener = openers[depth];
    if (canOpen && isWord(after) && opener.left + run.length === 3) break; // as in *a**b**c*
    const used = Math.min(left, opener.left, 2);
    const tag = mark === "~" ? "del" : ["em", "strong"][used - 1];
    const children = nodes.splice(opener.index + 1);
    nodes.push(element(tag, {}, children));
    left -= used;
    opener.left -= used;
    nodes[opener.index] = mark.repeat(opener.left);
    openers.length = opener.left > 0 ? depth + 1 : depth;
  }
  if (canOpen && left > 0 && left <= 3 && openers.length < MAX_NESTING) {
    openers.push({ mark, left, index: nodes.length });
  }
  nodes.push(mark.repeat(left));
}
