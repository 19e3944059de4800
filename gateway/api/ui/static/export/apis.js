// Restates a chat completion request in each API that the gateway speaks.

const DEFAULT_LIMIT = 4096; // Messages wants one

/** Each `body` takes `{model, messages, max_tokens, grammar, schema, tools}` and any samplers. */
export const APIS = {
  chat: { path: "v1/chat/completions", body: chat },
  responses: { path: "v1/responses", body: responses },
  messages: { path: "v1/messages", body: messages },
  ollama: { path: "api/chat", body: ollama },
};

/** JSON whose numbers stay as they were typed, where a double would round them. */
export const parseExactly = (text) => JSON.parse(text, (_, value, { source }) => (typeof value === "number" ? JSON.rawJSON(source) : value));

function chat({ schema, ...fields }) {
  return { ...fields, response_format: given(schema, { type: "json_schema", json_schema: { name: "answer", schema } }) };
}

function responses({ model, messages: turns, max_tokens, schema, tools, ...rest }) {
  const part = ({ text, image_url }) => (image_url ? { type: "input_image", image_url: image_url.url } : { type: "input_text", text });
  const input = turns.flatMap(({ role, content, tool_calls = [], tool_call_id }) => {
    if (role === "tool") return { type: "function_call_output", call_id: tool_call_id, output: content };
    const calls = tool_calls.map(({ id, function: call }) => ({ type: "function_call", call_id: id, ...call }));
    return [...(content ? [{ role, content: Array.isArray(content) ? content.map(part) : content }] : []), ...calls];
  });
  return {
    model,
    input,
    max_output_tokens: max_tokens,
    text: given(schema, { format: { type: "json_schema", name: "answer", schema } }),
    tools: tools?.map((tool) => ({ type: "function", strict: false, ...tool.function })),
    ...rest,
  };
}

function messages({ model, messages: turns, max_tokens = DEFAULT_LIMIT, schema, tools, ...rest }) {
  const image = ({ type, data }) => ({ type: "image", source: { type: "base64", media_type: type, data } });
  function restate({ role, content, tool_calls, tool_call_id }) {
    if (role === "tool") return { role: "user", content: [{ type: "tool_result", tool_use_id: tool_call_id, content }] };
    if (Array.isArray(content)) return { role, content: content.map((part) => (part.image_url ? image(inline(part)) : part)) };
    const calls = tool_calls?.map(({ id, function: call }) => ({ type: "tool_use", id, name: call.name, input: argumentsOf(call) }));
    return { role, content: calls ? [...(content ? [{ type: "text", text: content }] : []), ...calls] : content };
  }
  return {
    model,
    max_tokens,
    system: turns.find(({ role }) => role === "system")?.content,
    messages: turns.filter(({ role }) => role !== "system").map(restate),
    output_config: given(schema, { format: { type: "json_schema", schema } }),
    tools: tools?.map(({ function: { parameters = { type: "object" }, ...tool } = {} }) => ({ ...tool, input_schema: parameters })),
    ...rest,
  };
}

function ollama({ model, messages: turns, max_tokens, schema, tools, grammar, ...samplers }) {
  const calls = turns.flatMap(({ tool_calls = [] }) => tool_calls);
  function restate({ role, content, tool_calls, tool_call_id }) {
    const parts = Array.isArray(content) ? content : null;
    return {
      role,
      content: parts ? parts.map(({ text = "" }) => text).join("") : content,
      images: parts?.filter((part) => part.image_url).map((part) => inline(part).data),
      tool_calls: tool_calls?.map(({ function: call }) => ({ function: { name: call.name, arguments: argumentsOf(call) } })),
      tool_name: calls.find(({ id }) => tool_call_id && id === tool_call_id)?.function.name,
    };
  }
  return { model, messages: turns.map(restate), stream: false, format: schema, tools, grammar, options: { ...samplers, num_predict: max_tokens } };
}

const given = (value, field) => (value === undefined ? undefined : field);

const argumentsOf = (call) => parseExactly(call.arguments || "{}");

function inline({ image_url: { url } }) {
  const [head, data] = url.split(";base64,");
  return { type: head.slice("data:".length), data };
}
