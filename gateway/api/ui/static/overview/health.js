// The header, and the notices under it: how the gateway is, and how much of it this caller sees.

import { storedKey } from "../shared/api.js";
import { badge, byId, el, notice, patch } from "../shared/dom.js";
import { count, moment } from "../shared/format.js";

export function showHealth(status) {
  const { caller, config_error: fault, state_error: unsaved, models, engines } = status;
  const failing = models.filter((model) => model.error && !model.loaded && !model.base).length;
  const slow = engines.filter(({ advice }) => advice);
  const refused = models.filter((model) => model.change_error && !model.base).length;
  const anonymous = !storedKey.get();
  showState(...stateOf(status));
  const alerts = [failing && `${count(failing, "model")} failing`, refused && `${count(refused, "change")} refused`, fault && "Config ignored", unsaved && "Usage not saved"];
  patch(byId("alerts"), alerts.map((text) => text && badge("bad", text)), slow.length && badge("warn", "Slow engine"));
  patch(byId("caller"), !anonymous && `${caller.name}${caller.admin ? " (admin)" : ""}`);
  patch(byId("started"), `The gateway started at ${moment(new Date(status.started * 1000))}`);
  byId("reload").hidden = !status.has_config; // which only an admin is told
  byId("key-toggle").hidden = anonymous && caller.admin; // there are no keys
  const who = anonymous ? "Without a key, you see only anonymous callers'" : "This key is not an admin's. It sees only its own";
  patch(
    byId("notices"),
    fault && notice("bad", "The config on disk is faulty, so the last good one is in use", el("pre", {}, fault)),
    unsaved && notice("bad", "Usage cannot be written, so this gateway counts alone", el("pre", {}, unsaved)),
    slow.map(({ name, advice }) => notice("warn", `Engine ${name} is slower than it could be: ${advice}.`)),
    !caller.admin && el("p", { id: "scope", class: "notice idle" }, `${who} models, requests, usage and refusals.`),
  );
}

export function showState(tone, state, outage = "") {
  patch(byId("health"), badge(tone, state));
  patch(byId("outage"), outage);
  byId("outage").hidden = !outage;
  document.body.classList.toggle("stale", Boolean(outage));
}

function stateOf({ role, ready, draining, nodes, models }) {
  if (draining) return ["warn", "Draining"];
  if (role === "front" && !nodes.some((node) => node.state === "ready")) return ["warn", "Waiting for nodes"];
  if (ready) return ["good", "Ready"];
  if (role === "front") return ["warn", "Starting"];
  // Another try at a model that keeps failing is no sign that readiness is near.
  const hopeful = models.some((model) => model.progress && !model.error);
  return hopeful ? ["warn", "Loading models"] : ["bad", "Not ready"];
}
