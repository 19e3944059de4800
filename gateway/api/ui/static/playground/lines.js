// Line numbers for a textarea. An unseen copy of the text lies under it, so that both wrap alike.

import { byId, el } from "../shared/dom.js";

export function numberLines(text) {
  const copy = byId("lines");
  const lines = text.split("\n");
  while (copy.children.length > lines.length) copy.lastChild.remove();
  const rows = [...copy.children];
  lines.forEach((line, place) => {
    if (!rows[place]) copy.append(el("div", {}, line));
    else if (rows[place].textContent !== line) rows[place].textContent = line;
  });
  copy.querySelector(".faulty")?.classList.remove("faulty");
}

/** Marks the line in which `before` ends, and scrolls that place to the middle of the editor. */
export function showPlace(before) {
  const [editor, copy] = ["editor", "lines"].map(byId);
  const lines = before.split("\n");
  const row = copy.children[lines.length - 1];
  const range = new Range();
  range.selectNode(row);
  if (lines.at(-1)) range.setStart(row.firstChild, lines.at(-1).length - 1);
  row.classList.add("faulty");
  editor.scrollTop += range.getBoundingClientRect().top - editor.getBoundingClientRect().top - editor.clientHeight / 2;
  editor.scrollIntoView({ block: "nearest" });
}
