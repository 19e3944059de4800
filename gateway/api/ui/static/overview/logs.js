// A dialog with what a model's backends have written, the failed ones first.

import { badge, byId, el, notice, onClick, patch } from "../shared/dom.js";
import { facts } from "../shared/format.js";
import { poll } from "../shared/poll.js";

const LINES = 200;

export function logButton(model) {
  return el("button", { type: "button", class: "small", "aria-label": `Log of ${model}`, "data-key": "log", "data-log": model }, "Log");
}

export function logs(signal) {
  const dialog = byId("log");

  function open({ dataset: { log: model } }) {
    const closed = new AbortController();
    dialog.addEventListener("close", () => closed.abort(), { once: true });
    patch(byId("log-title"), `Log of ${model}`);
    patch(byId("log-lines"));
    dialog.showModal();
    poll(() => `admin/logs?${new URLSearchParams({ model, lines: LINES })}`, {
      everyMs: 2000,
      signal: closed.signal,
      onData: show,
      onError: (error) => patch(byId("log-lines"), notice("bad", "No log", el("p", {}, error.message))),
    });
  }

  onClick("[data-log]", signal, open);
  onClick("#log .heading button", signal, () => dialog.close());
  signal.addEventListener("abort", () => dialog.close());
}

function show({ logs: found }) {
  const none = el("p", { class: "muted" }, "No process of this model is running here, and none has failed.");
  patch(byId("log-lines"), found.length ? found.map(section) : none);
}

function section({ replica, pid, running, lines }) {
  const title = el("p", { class: "title" }, running ? badge("good", "running") : badge("bad", "failed"), facts(replica, `pid ${pid}`));
  return el("section", { class: "stack", "data-key": pid }, title, el("div", { class: "tail", tabindex: 0 }, el("pre", {}, lines.join("\n") || "It wrote nothing.")));
}
