// The message in the corner. A success fades by itself, and a failure stays until its cause has gone or it is dismissed.

import { byId, el, notice, onClick } from "./dom.js";

const SHOWN_MS = 5000; // at least, so that it can be read
let shown = null;

export const showSuccess = (title) => show(notice("good", title), () => true);

/** `isOver` is asked of each status from the gateway. */
export const showFailure = (title, message, isOver = () => false) => show(notice("bad", title, el("pre", {}, message), dismiss()), isOver);

export const showWarning = (title, message) => show(notice("warn", title, el("p", {}, message), dismiss()), () => false);

export function reviewToast(status) {
  if (shown && performance.now() - shown.since > SHOWN_MS && shown.isOver(status)) clear();
}

function show(toast, isOver) {
  shown = { since: performance.now(), isOver };
  byId("toast").replaceChildren(toast);
}

function clear() {
  shown = null;
  byId("toast").replaceChildren();
}

const dismiss = () => el("button", { type: "button" }, "Dismiss");

let cameFrom = null;
byId("toast").addEventListener("focusin", ({ relatedTarget }) => (cameFrom = relatedTarget ?? cameFrom));
onClick("#toast button", undefined, () => {
  clear();
  cameFrom?.focus({ preventScroll: true });
});
