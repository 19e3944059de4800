// What is shown with an answer: its tool calls, how it ended, its figures, and what decoding did not enforce.

import { badge, el, notice } from "../shared/dom.js";
import { count, duration, facts, rate, whole, words } from "../shared/format.js";
import { speedOf } from "../overview/request.js";
import { toolsOf } from "../playground/constraint.js";

const FINISHED = ["stop", "tool_calls"];

export const hasOutput = ({ thought, text, calls }) => Boolean(thought || text || calls.length);

/** The arguments stay as they came: a trip through JavaScript would round big integers. */
export function callRow({ name, given }) {
  return el("li", { class: "stack" }, el("p", { class: "title" }, badge("second", "tool call"), el("strong", {}, name)), el("pre", {}, given));
}

/** A warning for an answer that was stopped or cut, and otherwise nothing. */
export function incomplete({ state, reason, tokens }) {
  if (state === "stopped") return notice("warn", "Stopped", el("p", {}, "The text is incomplete."));
  if (state !== "ended" || FINISHED.includes(reason)) return null;
  const why = reason === "length" ? "It reached max tokens or the end of the context" : `It ended with "${reason}"`;
  return notice("warn", facts("Cut short", tokens && count(tokens, "token")), el("p", {}, `${why}, so the text is incomplete.`));
}

export function figures({ id, record }) {
  const link = id && el("a", { href: "#overview", "data-request": id, "data-key": "record" }, "Where its time went");
  const repairs = (record?.repaired ?? []).map((kind) => badge("warn", `repaired: ${words(kind)}`));
  return el("p", { class: "title detail figures" }, record && recordFacts(record), ...repairs, link);
}

function recordFacts(record) {
  const { usage, cache, seconds, generation_seconds: generating, stalled_seconds: stalled } = record;
  const speed = speedOf(record);
  return facts(
    record.incidents.some(({ kind }) => kind === "fallback") && `written by ${record.model}`,
    speed && `${rate(speed)} tokens a second`,
    usage?.generated_tokens && `first token after ${duration(Math.max(seconds - generating - stalled, 0))}`,
    usage?.prompt_tokens && `${whole(cache.tokens)} of ${count(usage.prompt_tokens, "prompt token")} reused${cache.tokens ? ` from ${cache.source}` : ""}`,
  );
}

/** A tool's keywords come as `name#pointer`, and its calls are verified only if it is strict. */
export function relaxedNotice({ relaxed, asked: { constraint } }) {
  if (!relaxed) return null;
  const strict = new Set(toolsOf(constraint).flatMap((tool) => (tool?.function?.strict === true ? [tool.function.name] : [])));
  const isVerified = (place) => constraint.kind !== "tools" || strict.has(place.split("#")[0]);
  const list = (places, text) => places.length && el("div", {}, el("p", {}, text), el("pre", {}, places.join("\n")));
  const unheld = relaxed.filter((place) => !isVerified(place));
  return notice(
    unheld.length ? "warn" : "idle",
    "Decoding left out some keywords",
    list(relaxed.filter(isVerified), "A finished answer is verified against these:"),
    list(unheld, 'Nothing enforces these. Give the tool "strict": true to have its calls verified:'),
  );
}
