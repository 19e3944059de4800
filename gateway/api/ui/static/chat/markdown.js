// Markdown as models write it, made into elements that can neither run nor fetch anything.
// HTML stays text, and a link or an image is shown as its label and its address.
// A formula in TeX stays as it was written.

import { copyButton, el, patch } from "../shared/dom.js";

const MAX_DEPTH = 8;
const FENCE = /^( *)(`{3,}(?!.*`)|~{3,})/;
const HEADING = /^ {0,3}(#{1,6}) (.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) /;
const DIVIDER = /^(?=.*\|)(?=.*-)[ |:-]+$/;
// Each span has a bound, so that a text full of openers takes linear time.
const SPAN = new RegExp(
  [
    /(?<formula>\\\([^]{1,500}?\\\)|\\\[\s[^]{1,1000}?\\\]|\$\$[^]{1,1000}?\$\$)/,
    /\\(?<escaped>[!-/:-@[-`{-~])/,
    /(?<!`)(?<ticks>`{1,3})(?<code>[^`].{0,500}?)\k<ticks>/,
    /!?\[(?<label>[^\]\n]{0,300})\]\((?<address>(?:[^\s()]|\([^\s()]{0,100}\)){1,1000})\)/,
    /\*\*(?<strong>\S.{0,500}?)\*\*(?!\*)/,
    /~~(?<del>\S.{0,500}?)~~/,
    /(?<![\w*])(?<mark>[*_])(?<em>[^\s*_].{0,500}?)(?<!\s)\k<mark>(?![\w*])/,
  ]
    .map(({ source }) => source)
    .join("|"),
  "g",
);

const shown = new WeakMap(); // by container: its text, and the line on which each of its blocks starts

/** Makes `container` show `text`. Of a text that has only grown, just the end is read again. */
export function showMarkdown(container, text) {
  const before = shown.get(container);
  if (before?.text === text) return;
  // A line that is half written may yet join the block before it.
  const settled = before && text.startsWith(before.text) ? Math.max(before.starts.length - 2, 0) : 0;
  const starts = before?.starts.slice(0, settled) ?? [];
  const fresh = blocks(text.split(/\r?\n/), 0, settled && before.starts[settled], starts);
  patch(container, [...container.children].slice(0, settled), fresh);
  // `patch` holds selected text still, so that part is not done with.
  const selection = getSelection();
  const held = !selection.isCollapsed && selection.containsNode(container, true);
  if (!held) shown.set(container, { text, starts });
  else if (!settled) shown.delete(container);
}

/** Each reader takes the lines and a place in them, and gives an element and the place after it, or nothing. */
const READERS = [fence, heading, rule, quote, list, table];

/** The blocks from line `from` on. The line on which each starts is added to `starts`. */
function blocks(lines, depth, from = 0, starts = []) {
  if (depth > MAX_DEPTH) return [el("p", {}, lines.join("\n"))];
  const found = [];
  let paragraph = [];
  function endParagraph() {
    if (paragraph.length) found.push(el("p", {}, spans(paragraph.join("\n"))));
    paragraph = [];
  }
  for (let at = from; at < lines.length; ) {
    const [block, next = at + 1] = READERS.reduce((read, reader) => read || reader(lines, at, depth), null) || [];
    if (block || (lines[at].trim() && !paragraph.length)) starts.push(at);
    if (block || !lines[at].trim()) endParagraph();
    else paragraph.push(lines[at]);
    if (block) found.push(block);
    at = next;
  }
  endParagraph();
  return found;
}

/** The place of the first line from `at` on that `belongs` does not take. */
function endOf(lines, at, belongs) {
  while (at < lines.length && belongs(lines[at], at)) at++;
  return at;
}

const unindent = (line, most) => line.slice(Math.min(most, line.length - line.trimStart().length));

/** One that is still being written has no end yet. */
function fence(lines, at) {
  const [, indent, marks] = FENCE.exec(lines[at]) ?? [];
  if (!marks) return null;
  const end = endOf(lines, at + 1, (line) => !(line.trim().startsWith(marks) && /^[`~]+$/.test(line.trim())));
  const code = lines.slice(at + 1, end).map((line) => unindent(line, indent.length));
  return [el("div", { class: "code" }, copyButton(), el("pre", {}, code.join("\n"))), end + 1];
}

/** The page's own headings take the first two levels. */
function heading(lines, at) {
  const [, marks, text] = HEADING.exec(lines[at]) ?? [];
  return marks && [el(`h${Math.min(marks.length + 2, 6)}`, {}, spans(text))];
}

function rule(lines, at) {
  return lines[at].length < 200 && RULE.test(lines[at]) && [el("hr")];
}

function quote(lines, at, depth) {
  const end = endOf(lines, at, (line) => QUOTE.test(line));
  const inner = lines.slice(at, end).map((line) => line.replace(QUOTE, ""));
  return end > at && [el("blockquote", {}, blocks(inner, depth + 1)), end];
}

function list(lines, at, depth) {
  const [, indent, start] = ITEM.exec(lines[at]) ?? [];
  if (indent === undefined) return null;
  const items = [];
  for (let item; (item = ITEM.exec(lines[at] ?? "")) && !item[2] === !start; ) {
    const end = endOf(lines, at + 1, (line) => !line.trim() || line.startsWith(`${indent}  `));
    const rest = lines.slice(at + 1, end).map((line) => unindent(line, item[0].length));
    items.push(el("li", {}, blocks([lines[at].slice(item[0].length), ...rest], depth + 1)));
    at = end;
  }
  return [start ? el("ol", { start }, items) : el("ul", {}, items), at];
}

function table(lines, at) {
  if (!lines[at].includes("|") || !DIVIDER.test(lines[at + 1] ?? "")) return null;
  const end = endOf(lines, at + 2, (line) => line.includes("|"));
  const cells = (line) => line.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/);
  const row = (tag) => (line) => el("tr", {}, cells(line).map((cell) => el(tag, {}, spans(cell.trim().replaceAll("\\|", "|")))));
  const rows = [row("th")(lines[at]), ...lines.slice(at + 2, end).map(row("td"))];
  return [el("div", { class: "table", tabindex: 0 }, el("table", {}, rows)), end];
}

function spans(text, depth = 0) {
  if (depth > MAX_DEPTH) return [text];
  const found = [];
  let at = 0;
  for (const { 0: whole, index, groups } of text.matchAll(SPAN)) {
    found.push(text.slice(at, index), span(groups, depth + 1));
    at = index + whole.length;
  }
  return [...found, text.slice(at)];
}

function span({ formula, escaped, code, label, address, ...styles }, depth) {
  if (formula || escaped) return formula ?? escaped;
  if (code) return el("code", {}, code);
  if (address) return el("span", {}, ...spans(label, depth), " ", el("span", { class: "muted" }, `(${address})`));
  const tag = ["strong", "del", "em"].find((name) => styles[name]);
  return el(tag, {}, spans(styles[tag], depth));
}
