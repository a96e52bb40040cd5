// Markdown's blocks, as chat models write them: paragraphs, headings, fenced code, lists, quotes, rules and tables.
"use strict";

const FENCE = /^( *)(`{3,}(?!.*`)|~{3,})(.*)$/;
const HEADING = /^ {0,3}(#{1,6}) (.*)$/;
const RULE = /^ {0,3}([-*_]) *\1 *\1(?: |\1)*$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) {1,4}/;
const MAX_COLUMNS = 64;

/**
 * Shows a text that grows. Blocks that have not changed keep their nodes, so that a long
 * answer stays fast, and a selection or a scrolled block of code stays as it is.
 */
class MarkdownView {
  #sources = [];

  constructor(container) {
    this.container = container;
  }

  show(text) {
    const lines = text.split(/\r?\n/);
    const blocks = readBlocks(lines, 0);
    const sources = blocks.map(({ start, end }) => lines.slice(start, end).join("\n"));
    let kept = 0;
    while (kept < sources.length && sources[kept] === this.#sources[kept]) kept++;
    for (let count = this.#sources.length; count > kept; count--) this.container.lastChild.remove();
    for (const block of blocks.slice(kept)) this.container.append(block.render());
    this.#sources = sources;
  }
}

/** Returns the blocks of some lines, each with its range of lines and a function that makes its element. */
function readBlocks(lines, depth) {
  const containers = depth < MAX_NESTING ? [readQuote, readList] : [];
  const readers = [readCode, readHeading, readRule, ...containers, readTable, readParagraph];
  const blocks = [];
  let start = 0;
  while (start < lines.length) {
    if (isBlank(lines[start])) {
      start++;
      continue;
    }
    let block;
    for (const read of readers) block ??= read(lines, start, depth);
    blocks.push({ start, ...block });
    start = block.end;
  }
  return blocks;
}

const renderBlocks = (lines, depth) => readBlocks(lines, depth).map((block) => block.render());
const isBlank = (line) => line.trim() === "";
const indentOf = (line) => line.search(/[^ ]|$/);
const unindent = (line, most) => line.slice(Math.min(most, indentOf(line)));
const expandIndent = (line) => line.replace(/^\t+/, (tabs) => "    ".repeat(tabs.length));

/** Returns the index of the first line from start on that fails the test. */
function skip(lines, start, test) {
  let end = start;
  while (end < lines.length && test(lines[end], end)) end++;
  return end;
}

// Each reader returns { end, render } for a block of its kind that begins at start, and else null.

/** A fence that is not closed yet runs to the end, so code looks like code while it arrives. */
function readCode(lines, start) {
  const match = FENCE.exec(lines[start]);
  if (!match) return null;
  const [, indent, fence, info] = match;
  const closes = (line) => line.trim().startsWith(fence) && /^(`+|~+)$/.test(line.trim());
  const last = skip(lines, start + 1, (line) => !closes(line) || indentOf(line) > indent.length + 3);
  const render = () => {
    const code = lines.slice(start + 1, last).map((line) => unindent(line, indent.length)).join("\n");
    const copier = copyOnClick(element("button", { type: "button" }, "Copy"), () => code);
    const caption = element("figcaption", {}, element("span", {}, info.trim()), copier);
    return element("figure", {}, caption, element("pre", { tabIndex: 0 }, element("code", {}, code)));
  };
  return { end: last + 1, render };
}

function readHeading(lines, start) {
  const match = HEADING.exec(lines[start]);
  if (!match) return null;
  const level = Math.min(match[1].length + 1, 6); // the page's own title is the only h1
  return { end: start + 1, render: () => element(`h${level}`, {}, renderInline(match[2].trim())) };
}

function readRule(lines, start) {
  return RULE.test(lines[start]) ? { end: start + 1, render: () => element("hr") } : null;
}

function readQuote(lines, start, depth) {
  const end = skip(lines, start, (line) => QUOTE.test(line));
  if (end === start) return null;
  const inner = lines.slice(start, end).map((line) => line.replace(QUOTE, ""));
  return { end, render: () => element("blockquote", {}, renderBlocks(inner, depth + 1)) };
}

/** Models indent by two spaces under any marker, so that is enough for a line to belong to an item. */
function readList(lines, start, depth) {
  const first = ITEM.exec(lines[start]);
  if (!first) return null;
  const isNumbered = first[2] !== undefined;
  const items = [];
  let end = start;
  while (end < lines.length) {
    const marker = ITEM.exec(lines[end]);
    if (!marker || (marker[2] !== undefined) !== isNumbered || RULE.test(lines[end])) break;
    const belongs = (line) => isBlank(line) || indentOf(expandIndent(line)) >= marker[1].length + 2;
    const next = skip(lines, end + 1, belongs);
    const rest = lines.slice(end + 1, next).map((line) => unindent(expandIndent(line), marker[0].length));
    items.push([lines[end].slice(marker[0].length)].concat(rest));
    end = next;
  }
  const render = () => {
    const children = items.map((item) => element("li", {}, renderBlocks(item, depth + 1)));
    return isNumbered ? element("ol", { start: Number(first[2]) }, children) : element("ul", {}, children);
  };
  return items.length > 0 ? { end, render } : null;
}

function cellsOf(line) {
  const inner = line.trim().replace(/^\|/, "").replace(/(?<!\\)\|$/, "");
  return inner.split(/(?<!\\)\|/).map((cell) => cell.trim().replaceAll("\\|", "|"));
}

function startsTable(lines, start) {
  if (!lines[start].includes("|") || !lines[start + 1]?.includes("|")) return false;
  const rules = cellsOf(lines[start + 1]);
  const fits = rules.length <= MAX_COLUMNS && rules.length === cellsOf(lines[start]).length;
  return fits && rules.every((rule) => /^:?-+:?$/.test(rule));
}

function readTable(lines, start) {
  if (!startsTable(lines, start)) return null;
  const end = skip(lines, start + 2, (line) => line.includes("|"));
  const alignments = cellsOf(lines[start + 1]).map((rule) => {
    if (!rule.endsWith(":")) return "";
    return rule.startsWith(":") ? "center" : "right";
  });
  const row = (tag, line) => {
    const cells = cellsOf(line).map((text, i) => element(tag, { className: alignments[i] ?? "" }, renderInline(text)));
    return element("tr", {}, cells);
  };
  const render = () => {
    const head = element("thead", {}, row("th", lines[start]));
    const body = element("tbody", {}, lines.slice(start + 2, end).map((line) => row("td", line)));
    return element("div", { className: "table", tabIndex: 0 }, element("table", {}, head, body));
  };
  return { end, render };
}

/** A paragraph keeps its line breaks and indents, since a model means them in verse and in unfenced code. */
function readParagraph(lines, start) {
  const startsOther = (line) => [FENCE, HEADING, RULE, QUOTE, ITEM].some((pattern) => pattern.test(line));
  const end = skip(lines, start + 1, (line, i) => !isBlank(line) && !startsOther(line) && !startsTable(lines, i));
  return { end, render: () => element("p", {}, renderInline(lines.slice(start, end).join("\n").trimEnd())) };
}
