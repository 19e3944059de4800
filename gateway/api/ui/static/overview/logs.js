// A dialog with what a model's backends have written, the failed ones first.

import { badge, byId, el, notice, onClick, patch, smallButton } from "../shared/dom.js";
import { facts } from "../shared/format.js";
import { poll } from "../shared/poll.js";

const LINES = 200;

/** With a `pid`, and on a front its `node`, the button opens only that process's log. */
export function logButton(model, pid, node) {
  return smallButton("Log", { "aria-label": `Log of ${model}`, "data-log": model, "data-pid": pid ?? "", "data-node": node ?? "" });
}

export function logs(signal) {
  const dialog = byId("log");

  function open({ dataset: { log: model, pid, node } }) {
    const isWanted = (log) => !pid || (log.pid === Number(pid) && (!node || log.replica.startsWith(`${node}/`)));
    const closed = new AbortController();
    dialog.addEventListener("close", () => closed.abort(), { once: true });
    patch(byId("log-title"), `Log of ${model}`);
    patch(byId("log-lines"));
    dialog.showModal();
    poll(() => `admin/logs?${new URLSearchParams({ model, lines: LINES })}`, {
      everyMs: 2000,
      signal: closed.signal,
      onData: ({ logs: found }) => show(found.filter(isWanted), pid),
      onError: (error) => patch(byId("log-lines"), notice("bad", "No log", el("p", {}, error.message))),
    });
  }

  onClick("[data-log]", signal, open);
  signal.addEventListener("abort", () => dialog.close());
}

function show(found, pid) {
  const gone = `The log of process ${pid} is gone: only that of a replica's latest failure is kept.`;
  const none = el("p", { class: "muted" }, pid ? gone : "No process of this model is running here, and none has failed.");
  patch(byId("log-lines"), found.length ? found.map(section) : none);
}

function section({ replica, pid, running, lines }) {
  const title = el("p", { class: "title" }, running ? badge("good", "running") : badge("bad", "failed"), facts(replica, `pid ${pid}`));
  return el("section", { class: "stack", "data-key": pid }, title, el("div", { class: "tail", tabindex: 0 }, el("pre", {}, lines.join("\n") || "It wrote nothing.")));
}
