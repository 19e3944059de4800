// Shows the playground's answer as it was written: its reasoning, its text, its tool calls, and how it ended.

import { callRow, figures, hasOutput, incomplete, relaxedNotice } from "../answer/parts.js";
import { byId, notice, patch } from "../shared/dom.js";
import { count, facts } from "../shared/format.js";
import { isWellFormed } from "./constraint.js";
import { failure } from "./verdict.js";

/** Without an answer, it clears what was shown. */
export function showResult(answer) {
  patch(byId("reasoning"), answer?.thought);
  patch(byId("answer"), answer?.text);
  patch(byId("calls"), answer?.calls.map(callRow));
  patch(byId("ending"), answer && ending(answer));
  byId("export-playground").hidden = !answer || !isWellFormed(answer.asked.constraint);
}

function ending(answer) {
  const { state, error, tokens, asked } = answer;
  if (state === "running") return notice("idle", "Generating…");
  const outcome = error
    ? failure(error, asked.constraint, hasOutput(answer) ? "The answer above is void" : "")
    : (incomplete(answer) ?? notice("good", facts("Finished", tokens && count(tokens, "token"))));
  return [outcome, relaxedNotice(answer), answer.id && figures(answer)];
}
