// Reads a streamed chat completion, and says how it ended.

import { ApiError, events } from "./api.js";
import { el, notice } from "./dom.js";
import { count, facts } from "./format.js";

/** Hands each delta to `onDelta`. Throws for an error event, and for a stream that just stops. */
export async function readAnswer(response, onDelta) {
  const ending = {};
  for await (const data of events(response)) {
    if (data === "[DONE]") return ending;
    const { error, choices, usage } = JSON.parse(data);
    if (error) throw new ApiError(error);
    onDelta(choices?.[0]?.delta ?? {});
    ending.reason = choices?.[0]?.finish_reason ?? ending.reason;
    ending.tokens = usage?.completion_tokens ?? ending.tokens;
  }
  throw new Error("The connection closed before the answer ended.");
}

export function endingNotice({ reason, tokens }) {
  const length = tokens && count(tokens, "token");
  if (reason === "stop") return notice("good", facts("Finished", length));
  const why = reason === "length" ? "It reached max tokens or the end of the context" : `It ended with "${reason}"`;
  return notice("warn", facts("Cut short", length), el("p", {}, `${why}, so the text is incomplete.`));
}
