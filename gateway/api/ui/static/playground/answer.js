// Shows a streamed chat completion: its reasoning, its text, its tool calls, and how it ended.

import { ApiError, events } from "../shared/api.js";
import { badge, byId, el, notice, patch } from "../shared/dom.js";
import { count, duration, facts, rate } from "../shared/format.js";

const FINISHED = ["stop", "tool_calls"];

export function clearAnswer() {
  for (const id of ["reasoning", "answer", "calls", "ending"]) byId(id).replaceChildren();
}

export const hasAnswer = () => ["reasoning", "answer", "calls"].some((id) => byId(id).hasChildNodes());

/** Returns the notice of its ending. Throws for an error event, and for a stream that just stops. */
export async function showAnswer(response, sentAt, signal) {
  const ending = { id: response.headers.get("X-Request-Id"), fallback: response.headers.get("X-Gateway-Model") };
  const calls = [];
  for await (const data of events(response)) {
    signal.throwIfAborted();
    if (data === "[DONE]") return endingNotice(ending);
    const { error, choices, usage } = JSON.parse(data);
    if (error) throw new ApiError(error);
    const { reasoning_content: thought, content, tool_calls: pieces } = choices?.[0]?.delta ?? {};
    if (thought) byId("reasoning").append(thought);
    if (content) byId("answer").append(content);
    for (const { index, function: piece } of pieces ?? []) {
      calls[index] ??= { name: "", given: "" };
      calls[index].name += piece?.name ?? "";
      calls[index].given += piece?.arguments ?? "";
      patch(byId("calls"), calls.map(callRow));
    }
    if (thought || content || pieces) {
      ending.last = (performance.now() - sentAt) / 1000;
      ending.first ??= ending.last;
    }
    ending.reason = choices?.[0]?.finish_reason ?? ending.reason;
    ending.tokens = usage?.completion_tokens ?? ending.tokens;
  }
  throw new Error("The connection closed before the answer ended.");
}

/** The arguments stay as they came: a trip through JavaScript would round big integers. */
function callRow({ name, given }) {
  return el("li", { class: "stack" }, el("p", { class: "title" }, badge("second", "tool call"), el("strong", {}, name)), el("pre", {}, given));
}

function endingNotice({ id, fallback, reason, tokens, first, last }) {
  const length = tokens && count(tokens, "token");
  // Calls arrive whole, and a short answer in a burst, so neither shows a speed.
  const speed = reason !== "tool_calls" && last - first > 0.2 && `${rate((tokens - 1) / (last - first))} tokens a second`;
  const figures = facts(fallback && `written by ${fallback}`, first && `first token after ${duration(first)}`, speed);
  const link = id && el("a", { href: "#overview", "data-request": id }, "Where its time went");
  const detail = el("p", { class: "title detail" }, figures, link);
  if (FINISHED.includes(reason)) return notice("good", facts("Finished", length), detail);
  const why = reason === "length" ? "It reached max tokens or the end of the context" : `It ended with "${reason}"`;
  return notice("warn", facts("Cut short", length), el("p", {}, `${why}, so the text is incomplete.`), detail);
}
