// What the dialogs share: closing, copying a text, and asking before something is lost.

import { byId, onClick, patch } from "./dom.js";

const COPIED_MS = 2000;

/** Resolves to whether the user agreed. */
export function confirmed(title, consequence, action) {
  const dialog = byId("confirm");
  patch(byId("confirm-title"), title);
  patch(byId("confirm-text"), consequence);
  patch(byId("confirm-action"), action);
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => dialog.addEventListener("close", () => resolve(dialog.returnValue === "yes"), { once: true }));
}

/** By way of a selection, since `navigator.clipboard` is missing on a page that comes over plain HTTP. */
export function copy(button, text) {
  document.oncopy = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  getSelection().selectAllChildren(button);
  const copied = document.execCommand("copy");
  getSelection().removeAllRanges();
  document.oncopy = null;
  if (!copied) return;
  button.textContent = "Copied";
  setTimeout(() => (button.textContent = "Copy"), COPIED_MS);
}

onClick("dialog [data-close]", undefined, (button) => button.closest("dialog").close(button.dataset.close));
onClick("[data-copy]", undefined, (button) => copy(button, button.closest(".fields, .code").querySelector("pre").textContent));
