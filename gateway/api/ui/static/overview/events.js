// Shows the latest refusals, crashes, failed loads and faulty configs, with their reasons.

import { badge, byId, el, emptyRow, patch } from "../shared/dom.js";
import { facts, moment, whole, words } from "../shared/format.js";
import { logButton } from "./logs.js";

const OF_A_BACKEND = ["crash", "load_failure"];
const CAUSES = { outside: "ended from outside", stall: "stalled", lost: "connection lost" };

export function showEvents({ events, models, caller }) {
  const logged = new Set(caller.admin ? models.map(({ name }) => name) : []);
  const none = caller.admin ? "None so far." : "None that this caller may see. An admin's key sees everyone's.";
  patch(byId("events"), events.length ? events.map((event) => eventRow(event, logged)) : emptyRow(none));
}

function eventRow({ time, topic, model, reason, key, message, times, pid, node }, logged) {
  const date = new Date(time * 1000);
  const title = el(
    "p",
    { class: "title" },
    badge(topic === "refusal" ? "warn" : "bad", words(topic)),
    reason !== topic && el("strong", {}, CAUSES[reason] ?? reason),
    el("time", { class: "detail end", datetime: date.toISOString() }, moment(date)),
  );
  const about = facts(model, node && `on ${node}`, key && key !== "anonymous" && `key ${key}`, times > 1 && `${whole(times)} times`);
  const log = OF_A_BACKEND.includes(topic) && logged.has(model) && pid && logButton(model, pid, node);
  const sameness = JSON.stringify([topic, model, reason, key, message, node]);
  return el("li", { "data-key": sameness }, title, el("p", { class: "title detail" }, about, log), el("pre", {}, message));
}
