// Shows the latest refusals, crashes, failed loads and faulty configs, with their reasons.

import { badge, byId, el, patch } from "./dom.js";
import { facts, moment, words } from "./format.js";

export function showEvents(events) {
  patch(byId("events"), events.length ? events.map(eventRow) : el("li", { class: "muted" }, "None so far."));
}

function eventRow({ time, topic, model, reason, key, message }) {
  const date = new Date(time * 1000);
  const title = el(
    "p",
    { class: "title" },
    badge(topic === "refusal" ? "warn" : "bad", words(topic)),
    reason !== topic && el("strong", {}, reason),
    el("span", { class: "detail" }, facts(model, key && key !== "anonymous" && `key ${key}`)),
    el("time", { class: "detail", datetime: date.toISOString() }, moment(date)),
  );
  return el("li", { "data-key": time }, title, el("pre", {}, message));
}
