// Markdown as models write it, made into elements that can neither run nor fetch anything.
// HTML stays text, and a link or an image is shown as its label and its address.

import { el } from "../shared/dom.js";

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
    /\\(?<escaped>[!-/:-@[-`{-~])/,
    /(?<!`)(?<ticks>`{1,3})(?<code>[^`].{0,500}?)\k<ticks>/,
    /!?\[(?<label>[^\]\n]{0,300})\]\((?<address>[^\s)]{1,1000})\)/,
    /\*\*(?<strong>\S.{0,500}?)\*\*(?!\*)/,
    /~~(?<del>\S.{0,500}?)~~/,
    /(?<![\w*])(?<mark>[*_])(?<em>[^\s*_].{0,500}?)(?<!\s)\k<mark>(?![\w*])/,
  ]
    .map(({ source }) => source)
    .join("|"),
  "g",
);

export const markdown = (text) => blocks(text.split(/\r?\n/), 0);

/** Each reader takes the lines and a place in them, and gives an element and the place after it, or nothing. */
const READERS = [fence, heading, rule, quote, list, table];

function blocks(lines, depth) {
  if (depth > MAX_DEPTH) return [el("p", {}, lines.join("\n"))];
  const found = [];
  let paragraph = [];
  function endParagraph() {
    if (paragraph.length) found.push(el("p", {}, spans(paragraph.join("\n"))));
    paragraph = [];
  }
  for (let at = 0; at < lines.length; ) {
    const [block, next = at + 1] = READERS.reduce((read, reader) => read || reader(lines, at, depth), null) || [];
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
  return [el("pre", { tabindex: 0 }, code.join("\n")), end + 1];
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
  const row = (tag) => (line) => el("tr", {}, cells(line).map((cell) => el(tag, {}, spans(cell.trim()))));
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

function span({ escaped, code, label, address, ...styles }, depth) {
  if (escaped) return escaped;
  if (code) return el("code", {}, code);
  if (address) return el("span", {}, ...spans(label, depth), " ", el("span", { class: "muted" }, `(${address})`));
  const tag = ["strong", "del", "em"].find((name) => styles[name]);
  return el(tag, {}, spans(styles[tag], depth));
}
