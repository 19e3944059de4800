// Shows what the gateway said of a constraint and its samples, with a caret under the offending character.

import { placeOf, toolOf } from "./constraint.js";
import { el, notice } from "../shared/dom.js";
import { facts } from "../shared/format.js";
import { characterAt, offsetOfPosition, scanJson } from "./locate.js";

const REACH = 60; // characters shown on each side of the caret

export function titleOf(error, constraint, lead) {
  const tool = toolOf(error, constraint);
  return facts(lead, error.code, error.status && `HTTP ${error.status}`, tool && `tool ${tool}`) || "The request failed";
}

export const failure = (error, constraint, lead = "") => located("bad", titleOf(error, constraint, lead), error, constraint);

/** The playground takes a click on the button to its offset in the editor. */
function located(tone, title, fault, constraint) {
  const offset = placeOf(fault, constraint);
  if (offset === undefined) return notice(tone, title, el("p", {}, fault.message));
  // The later lines of such a message draw the same caret for a terminal.
  const message = fault.line ? fault.message.split("\n")[0] : fault.message;
  const line = constraint.text.slice(0, offset).split("\n").length;
  const button = el("button", { type: "button", "data-offset": offset }, `Go to line ${line}`);
  return notice(tone, title, el("p", {}, message), excerpt(constraint.text, offset), button);
}

export function success(report, constraint, samples) {
  if (report.checked === false) {
    return [notice("warn", "Not checked", el("p", {}, "This model is configured with `validate: false`."))];
  }
  const relaxed = report.relaxed.length && [
    el("p", {}, "Decoding leaves out these keywords, and the finished answer is verified against them:"),
    el("pre", {}, report.relaxed.join("\n")),
  ];
  return [
    notice("good", `The ${report.kind} is valid`, relaxed),
    ...(report.warnings ?? []).map((warning) => located("warn", "Warning", warning, constraint)),
    ...report.samples.map((result, place) => sampleResult(result, samples[place], `Sample ${place + 1}`)),
  ];
}

function sampleResult({ valid, message, position, pointer }, text, name) {
  if (valid) return notice("good", `${name} matches`);
  const offset = position === undefined ? scanJson(text, pointer ?? "").offset : offsetOfPosition(text, position);
  return notice("bad", `${name} does not match`, el("p", {}, message), excerpt(text, offset));
}

function excerpt(text, offset) {
  const character = characterAt(text, offset).replace("\n", "");
  const before = [...text.slice(0, offset).split("\n").at(-1)];
  const after = [...text.slice(offset + character.length).split("\n", 1)[0]];
  return el(
    "pre",
    { class: "excerpt" },
    (before.length > REACH ? "…" : "") + before.slice(-REACH).join(""),
    el("mark", {}, character || " ", el("span", { class: "caret", "aria-hidden": true }, "^")),
    after.slice(0, REACH).join("") + (after.length > REACH ? "…" : ""),
  );
}
