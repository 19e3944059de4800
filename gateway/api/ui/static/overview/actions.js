// What an admin can do: load, unload or restart a model, and reload the config.

import { request } from "../shared/api.js";
import { byId, el, notice, onClick } from "../shared/dom.js";

const TOAST_MS = 5000;
const ACTIONS = {
  load: { routes: ["load"], done: "is loaded" },
  unload: { routes: ["unload"], done: "is unloaded, or will be when its requests end" },
  restart: { routes: ["unload", "load"], done: "was restarted" },
};

/** Returns the action that is under way, by model. `refresh` is called when that changes. */
export function actions(signal, refresh) {
  const pending = new Map();
  let loading = new AbortController();

  async function act({ action, model }) {
    if (pending.has(model)) return;
    const { routes, done } = ACTIONS[action];
    const waiting = new AbortController();
    const over = AbortSignal.any([signal, waiting.signal]);
    pending.set(model, action);
    refresh();
    await report(over, `${model} ${done}`, `Could not ${action} ${model}`, async () => {
      for (const route of routes) {
        // A load goes on without its caller, and a browser has few connections, so only the latest is waited for.
        if (route === "load") {
          loading.abort();
          loading = waiting;
        }
        await request(`admin/${route}`, { body: JSON.stringify({ model }), signal: over });
      }
    });
    pending.delete(model);
    refresh();
  }

  async function reload() {
    await report(signal, "The config was reloaded", "The config was not reloaded", () =>
      request("admin/reload", { body: "{}", signal }),
    );
    refresh();
  }

  onClick("[data-action]", signal, ({ dataset }) => act(dataset));
  onClick("#reload", signal, reload);
  onClick("#toast button", signal, () => byId("toast").replaceChildren());
  return pending;
}

/** A success fades by itself, and a failure stays until it is dismissed. */
async function report(signal, success, failure, work) {
  let toast = notice("good", success);
  try {
    await work();
    setTimeout(() => toast.remove(), TOAST_MS);
  } catch (error) {
    toast = notice("bad", failure, el("pre", {}, error.message), el("button", { type: "button" }, "Dismiss"));
  }
  if (!signal.aborted) byId("toast").replaceChildren(toast);
}
