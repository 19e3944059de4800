// One request: a line in the list, and under it, once opened, its error and where its time went.

import { badge, el, notice } from "../shared/dom.js";
import { count, duration, facts, moment, percent, rate, rough, whole, words } from "../shared/format.js";
import { bar, swatch } from "../shared/parts.js";

export const STAGES = [
  { field: "prepare_seconds", label: "checks", tone: "idle", doing: "checking and preparing it" },
  { field: "load_seconds", label: "load", tone: "second", doing: "waiting for the model to load" },
  { field: "queue_seconds", label: "queue", tone: "fourth", doing: "waiting for a slot" },
  { field: "prompt_seconds", label: "prompt", tone: "third", doing: "reading the prompt" },
  { field: "generation_seconds", label: "generation", tone: "accent", doing: "generating" },
  { field: "stalled_seconds", label: "stalled", tone: "bad", doing: "waiting on a backend that wrote nothing" },
];
const OUTCOMES = { ok: ["good", "ok"], running: ["accent", "running"], client_closed: ["idle", "left"], lost: ["warn", "unknown"] };
const PAUSES = { priority: "paused for a higher priority", cache: "paused as the slots' cache was full" };

/** A check that finds a fault in a grammar has done its job. */
export const isVerdict = ({ api, status }) => api === "grammar" && (status === 400 || status === 422);

/** Tokens a second while it was being written. The first token comes with the prompt. */
export const speedOf = ({ usage, generation_seconds: seconds }) => usage?.generated_tokens > 1 && seconds && (usage.generated_tokens - 1) / seconds;

export function requestRow(record, place, longest, open) {
  const { usage, status } = record;
  const asked = record.incidents.find(({ kind }) => kind === "fallback")?.detail;
  const [tone, outcome] = OUTCOMES[record.code] ?? (isVerdict(record) ? ["idle", "checked"] : [status < 500 ? "warn" : "bad", status]);
  const line = el(
    "button",
    { type: "button", class: "request", "aria-expanded": open, "data-place": place },
    el("time", { class: "detail" }, moment(new Date(record.time * 1000))),
    el("span", {}, badge(tone, outcome)),
    el("span", {}, el("strong", {}, record.model), " ", el("span", { class: "detail" }, facts(asked && `for ${asked}`, record.key, record.route))),
    el("span", { class: "detail figure" }, usage && facts(`${rough(usage.prompt_tokens)} in`, usage.generated_tokens && `${rough(usage.generated_tokens)} out`)),
    el("span", { class: "figure" }, duration(record.seconds)),
    timeline(record, longest),
    record.message && !open && el("span", { class: "detail gist" }, facts(record.code, record.message.split("\n")[0])),
  );
  return el("li", { "data-key": `${record.id} ${record.route}` }, line, open && story(record));
}

const timeline = (record, all) => bar(STAGES.map(({ field, tone }) => [record[field], tone]), all);

function story(record) {
  const { seconds, usage, incidents } = record;
  const [longest] = STAGES.toSorted((a, b) => record[b.field] - record[a.field]);
  const speed = speedOf(record) && ` at ${rate(speedOf(record))} a second`;
  const entries = {
    Id: el("code", {}, record.id),
    Tokens: usage && `${whole(usage.prompt_tokens)} in the prompt, ${whole(usage.generated_tokens)} generated${speed || ""}`,
    Cache: usage && cacheText(record.cache),
    Repaired: record.repaired?.map(words).join(", "),
    Replica: facts(record.replica, record.attempts > 1 && count(record.attempts, "attempt")),
    Incidents: [...Map.groupBy(incidents, incidentText)].map(([text, { length }]) => facts(text, length > 1 && `${length} times`)).join("\n"),
    Client: facts(record.client, record.forwarded_for && `forwarded for ${record.forwarded_for}`),
  };
  const stages = STAGES.filter(({ field }) => record[field]);
  return el(
    "div",
    { class: "story stack" },
    record.message && notice("bad", facts(record.code, `HTTP ${record.status}`), el("pre", {}, record.message)),
    record.code === "lost" && notice("warn", "How it ended is unknown", el("p", {}, "The gateway no longer has this request. If it restarted, that cut the request off.")),
    seconds && el("p", {}, `${percent(record[longest.field], seconds)} of its ${duration(seconds)} went to `, el("strong", {}, longest.doing), "."),
    timeline(record, seconds),
    el("p", { class: "legend" }, stages.map(({ field, label, tone }) => swatch(tone, label, " ", el("b", {}, duration(record[field]))))),
    el("dl", {}, Object.entries(entries).flatMap(([name, value]) => (value ? [el("dt", {}, name), el("dd", {}, value)] : []))),
  );
}

function incidentText({ kind, reason, detail }) {
  if (kind === "fallback") return `fell back from ${detail} · ${reason}`;
  return kind === "pause" ? (PAUSES[reason] ?? "paused") : facts(words(kind), reason, detail);
}

function cacheText({ source, tokens, reason }) {
  return facts(tokens ? `${count(tokens, "token")} reused from ${source}` : "nothing reused", reason);
}
