// Shows how much of the prompts was not read again.

import { el, emptyRow, showList } from "./dom.js";
import { duration, percent, rough } from "./format.js";
import { bar } from "./parts.js";

export function showCache(history) {
  showList("cache", history && [reuseRow(history)]);
}

function reuseRow({ prompt_tokens: all, cached_tokens: cached, span }) {
  if (!all) return emptyRow(`No prompts in the last ${duration(span)}.`);
  const detail = `${rough(cached)} of ${rough(all)} tokens, last ${duration(span)}`;
  return el(
    "li",
    { class: "stack" },
    el("p", { class: "title" }, el("strong", {}, `${percent(cached, all)} reused`), el("span", { class: "detail end" }, detail)),
    bar([[cached, "third"]], all),
  );
}
