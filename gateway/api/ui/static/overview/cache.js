// Shows how much of the prompts was not read again, and what the disk holds for that.

import { byId, el, emptyRow, patch } from "../shared/dom.js";
import { bytes, duration, percent, rough } from "../shared/format.js";
import { bar } from "../shared/parts.js";

export function showReuse({ prompt_tokens: all, cached_tokens: cached, span }) {
  const detail = `${rough(cached)} of ${rough(all)} tokens, last ${duration(span)}`;
  const none = `No prompts in the last ${duration(span)}.`;
  patch(byId("reuse"), all ? row(`${percent(cached, all)} reused`, detail, bar([[cached, "third"]], all)) : emptyRow(none));
}

export function showDisk({ prompt_cache: disk, caller }) {
  byId("cache").hidden = !caller.sees_traffic;
  patch(byId("disk"), disk && diskRow(disk));
}

function diskRow({ size, used, restored_tokens: restored, saved_seconds: saved }) {
  const gain = restored && el("p", { class: "detail" }, `${rough(restored)} tokens restored since the start, which saved ${duration(saved)}`);
  return row("On disk", `${bytes(used)} of ${bytes(size)}`, bar([[used, "second"]], Math.max(used, size)), gain);
}

function row(title, detail, ...rest) {
  const heading = el("p", { class: "title" }, el("strong", {}, title), el("span", { class: "detail end" }, detail));
  return el("li", { class: "stack" }, heading, ...rest);
}
