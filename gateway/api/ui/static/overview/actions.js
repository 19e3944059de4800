// What an admin can do: load, unload or restart a model, and reload the config.

import { request, requestJson } from "../shared/api.js";
import { onClick } from "../shared/dom.js";
import { showFailure, showSuccess } from "../shared/toast.js";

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
    try {
      for (const route of routes) {
        // A load goes on without its caller, and a browser has few connections, so only the latest is waited for.
        if (route === "load") {
          loading.abort();
          loading = waiting;
        }
        await request(`admin/${route}`, { body: JSON.stringify({ model }), signal: over });
      }
      showSuccess(`${model} ${done}`);
    } catch (error) {
      const isOver = ({ models }) => models.every(({ name, loaded }) => name !== model || loaded === (action !== "unload"));
      if (!over.aborted) showFailure(`Could not ${action} ${model}`, error.message, isOver);
    }
    pending.delete(model);
    refresh();
  }

  async function reload() {
    try {
      const { refused } = await requestJson("admin/reload", { body: "{}", signal });
      const reasons = Object.entries(refused ?? {}).map(([model, reason]) => `${model}: ${reason}`);
      if (!reasons.length) showSuccess("The config was reloaded");
      else showFailure("The config was reloaded, but a change was refused", reasons.join("\n"), ({ models }) => !models.some((each) => each.change_error));
    } catch (error) {
      if (!signal.aborted) showFailure("The config was not reloaded", error.message, (status) => !status.config_error);
    }
    refresh();
  }

  onClick("[data-action]", signal, ({ dataset }) => act(dataset));
  onClick("#reload", signal, reload);
  return pending;
}
