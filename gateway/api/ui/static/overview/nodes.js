// Shows a front's nodes.

import { badge, byId, el, patch, showList } from "../shared/dom.js";
import { count, whole, words } from "../shared/format.js";
import { summary, toneOf, troubledFirst } from "../shared/parts.js";

export function showNodes({ nodes }) {
  const ready = nodes.filter((node) => node.state === "ready");
  showList("nodes", troubledFirst(nodes, nodeRow));
  patch(byId("node-totals"), `${whole(ready.length)} of ${whole(nodes.length)} ready`);
}

function nodeRow(node) {
  const state = badge(toneOf(node), words(node.state));
  return el("li", { "data-key": node.url }, summary(node.url, state, `${count(node.busy, "request")} in flight`));
}
