// Asks for a chat completion, and gathers its stream into an answer. The chat and the playground show that.

import { ApiError, events, request, requestJson } from "../shared/api.js";
import { requestBody } from "../playground/constraint.js";

const RECORD_TRIES = 20;
const RECORD_WAIT_MS = 500;
const STREAMED = { stream: true, stream_options: { include_usage: true } };

/** `state` goes on to "ended", "stopped" or "failed". `asked` is `{fields, constraint}`. */
export const newAnswer = (asked) => ({ asked, state: "running", thought: "", text: "", calls: [] });

/** Sends a request and fills `answer`, and calls `onChange` as it grows and once it is over. */
export async function write(answer, { constraint, fields }, signal, onChange) {
  try {
    const response = await request("v1/chat/completions", { body: requestBody(constraint, { ...fields, ...STREAMED }), signal });
    answer.id = response.headers.get("X-Request-Id");
    answer.relaxed = response.headers.get("X-Gateway-Relaxed")?.split(", ").map(decodeURIComponent);
    await gather(answer, response, signal, onChange);
    answer.state = "ended";
  } catch (error) {
    answer.state = signal.aborted ? "stopped" : "failed";
    if (!signal.aborted) answer.error = { ...error, message: error.message };
  }
  onChange();
}

/** Adds the request's record, which alone tells of a stream's repairs and of where its prompt was cached. */
export async function addRecord(answer, isShown, onChange, tries = RECORD_TRIES) {
  if (!answer.id || !isShown()) return;
  const record = await requestJson(`requests/${encodeURIComponent(answer.id)}`).catch(() => undefined);
  // The gateway learns of a stop after the page does, and counts the tokens after that.
  const early = record?.code === "running" || (record?.code === "client_closed" && !record.usage?.prompt_tokens);
  if (early && tries > 1) return void setTimeout(addRecord, RECORD_WAIT_MS, answer, isShown, onChange, tries - 1);
  answer.record = record;
  onChange();
}

/** Throws for an error event, and for a stream that just stops. */
async function gather(answer, response, signal, onChange) {
  for await (const data of events(response)) {
    signal.throwIfAborted();
    if (data === "[DONE]") return;
    const { error, choices, usage } = JSON.parse(data);
    if (error) throw new ApiError(error);
    const { reasoning_content: thought, content, tool_calls: pieces } = choices?.[0]?.delta ?? {};
    answer.thought += thought ?? "";
    answer.text += content ?? "";
    for (const { index, id, function: piece } of pieces ?? []) {
      const call = (answer.calls[index] ??= { id, name: "", given: "" });
      call.name += piece?.name ?? "";
      call.given += piece?.arguments ?? "";
    }
    answer.reason = choices?.[0]?.finish_reason ?? answer.reason;
    answer.tokens = usage?.completion_tokens ?? answer.tokens;
    onChange();
  }
  throw new Error("The connection closed before the answer ended.");
}
