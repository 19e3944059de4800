// One turn of the conversation, with its buttons and forms. Each of those names what it does in `data-do`.

import { callRow, figures, hasOutput, incomplete, relaxedNotice } from "../answer/parts.js";
import { progressGauge } from "../overview/models.js";
import { isWellFormed } from "../playground/constraint.js";
import { titleOf } from "../playground/verdict.js";
import { copyButton, el, notice, smallButton } from "../shared/dom.js";
import { thumbnail } from "./images.js";

/** `progress` is that of the model's download or load, for an answer that has yet to begin. Its Markdown is left empty. */
export function turnRow(turn, place, { last, busy, editing, progress }) {
  const isAnswer = turn.role === "assistant";
  const speaker = { user: "You", tool: `Result of ${turn.call?.name}` }[turn.role] ?? turn.asked.fields.model;
  const body = editing ? { editor: editor(turn, last) } : isAnswer ? answerParts(turn, last, progress) : saidParts(turn);
  const parts = { speaker: el("p", { class: "speaker" }, speaker), ...body, buttons: turn.state !== "running" && !editing && buttons(turn, last, busy) };
  const present = Object.entries(parts).filter(([, part]) => part);
  for (const [name, part] of present) part.dataset.key = name;
  return el("li", { class: `turn ${turn.role}`, "data-place": place, "aria-busy": turn.state === "running" }, present.map(([, part]) => part));
}

function saidParts({ text, images, lostImages }) {
  const lost = lostImages && el("p", { class: "muted" }, "Its images were too large to keep through the reload.");
  return { images: images?.length ? el("div", { class: "row" }, images.map(thumbnail)) : lost, text: text && el("p", { class: "said" }, text) };
}

function answerParts(answer, last, progress) {
  const { state, thought, text, calls, error, asked } = answer;
  const running = state === "running";
  // What a grammar or a schema shaped is data, and Markdown would eat some of its characters.
  const isData = asked.constraint.kind !== "tools" && asked.constraint.text.trim();
  const open = answer.showsThought ?? (running && !text);
  return {
    waiting: running && !hasOutput(answer) && (progress ? progressGauge(progress) : el("p", { class: "muted" }, "Waiting for the first token…")),
    thought: thought && el("details", open ? { open: "" } : {}, el("summary", { "data-do": "thought" }, "Thoughts"), el("p", { class: "said muted" }, thought.trim())),
    text: text && (isData ? el("pre", {}, text) : el("div", { class: "markdown", "data-own": true })),
    calls: calls.length && el("ul", { class: "calls", "aria-label": "Tool calls" }, calls.map(callRow)),
    error: error && notice("bad", titleOf(error, asked.constraint, hasOutput(answer) && "The answer above is void"), el("pre", {}, error.message)),
    incomplete: incomplete(answer),
    relaxed: !running && relaxedNotice(answer),
    figures: !running && answer.id && figures(answer),
    results: last && answer.reason === "tool_calls" && state === "ended" && resultsForm(calls),
  };
}

function buttons({ role, text, error, asked }, last, busy) {
  const button = (label, action) => smallButton(label, { "data-do": action, "aria-disabled": busy });
  if (role !== "assistant") return el("div", { class: "row" }, button("Edit", "edit"));
  return el(
    "div",
    { class: "row" },
    text && copyButton({ "data-do": "copy" }),
    last && button("Retry", "retry"),
    text && !error && button("Edit", "edit"),
    isWellFormed(asked.constraint) && button("Request as code", "export"),
  );
}

function editor({ role, text }, last) {
  const resends = role !== "assistant";
  return el(
    "form",
    { class: "stack", "data-do": "save" },
    el("textarea", { name: "text", "aria-label": "Edited text" }, text),
    el("div", { class: "row" }, el("button", { class: "primary small" }, resends ? "Save and send" : "Save"), smallButton("Cancel", { "data-do": "cancel" })),
    resends && !last && el("p", { class: "detail" }, "The answers and messages after this one will be dropped."),
  );
}

function resultsForm(calls) {
  const field = ({ name }) => el("label", { class: "stack" }, `Result of ${name}`, el("textarea", { name: "result", required: "" }));
  return el("form", { class: "stack", "data-do": "results" }, ...calls.map(field), el("div", {}, el("button", { class: "primary small" }, "Send results")));
}
