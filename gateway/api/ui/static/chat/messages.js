// A conversation's turns as the messages of a chat completion.
//
// A turn is `{role: "user", text, images}`, `{role: "tool", text, call}`, or an answer with `role: "assistant"`.

export function messagesOf(system, turns) {
  return [...(system.trim() ? [{ role: "system", content: system }] : []), ...turns.flatMap(message)];
}

function message(turn, place, turns) {
  const { role, text } = turn;
  if (role === "tool") return { role, tool_call_id: turn.call.id, content: text };
  if (role === "user") return { role, content: turn.images.length ? withImages(turn) : text };
  // A failed answer is void, and a call that was given no result would leave the model waiting for one.
  const calls = turns[place + 1]?.role === "tool" ? turn.calls.map(toolCall) : undefined;
  if (turn.state === "failed" || !(text || calls)) return [];
  return { role, content: text, reasoning_content: turn.thought || undefined, tool_calls: calls };
}

function withImages({ text, images }) {
  return [...images.map((url) => ({ type: "image_url", image_url: { url } })), ...(text ? [{ type: "text", text }] : [])];
}

const toolCall = ({ id, name, given }) => ({ id, type: "function", function: { name, arguments: given } });
