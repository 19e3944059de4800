// Writes a request as a curl command or a Python program. The key is never in it, only a variable's name.

const KEY = "LLAMA_GATEWAY_KEY";
const CONSTANTS = { true: "True", false: "False", null: "None" };
// What each SDK takes by name. The rest is the gateway's own, and goes in `extra_body`.
const SDKS = {
  chat: { module: "openai", client: "OpenAI", base: "v1", call: "chat.completions", named: "messages max_tokens temperature top_p seed tools response_format", result: "choices[0].message" },
  responses: { module: "openai", client: "OpenAI", base: "v1", call: "responses", named: "input max_output_tokens temperature top_p tools text", result: "output" },
  messages: { module: "anthropic", client: "Anthropic", base: "", call: "messages", named: "messages max_tokens system tools output_config", result: "content" },
};

export function curl({ root, path, body, keyed }) {
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const words = [`curl ${quoted(root + path)}`, "-H 'Content-Type: application/json'", keyed && `-H "Authorization: Bearer $${KEY}"`];
  // From stdin, since an image is longer than an argument may be.
  return `${words.filter(Boolean).join(" \\\n  ")} \\\n  --data-binary @- <<'JSON'\n${JSON.stringify(body, null, 2)}\nJSON`;
}

export function python({ api, root, path, body, keyed }) {
  const key = keyed ? `os.environ["${KEY}"]` : '"none"';
  const lines = SDKS[api] ? withSdk(SDKS[api], root, body, key) : withHttpx(root + path, body, keyed && key);
  return [...(keyed ? ["import os", ""] : []), ...lines].join("\n");
}

function withSdk({ module, client, base, call, named, result }, root, body, key) {
  const fields = Object.entries(body).filter(([, value]) => value !== undefined);
  const { own = [], extra } = Object.groupBy(fields, ([name]) => (["model", ...named.split(" ")].includes(name) ? "own" : "extra"));
  return [
    `from ${module} import ${client}`,
    "",
    `client = ${client}(base_url=${literal(root + base)}, api_key=${key})`,
    `response = client.${call}.create(`,
    ...[...own, ...(extra ? [["extra_body", Object.fromEntries(extra)]] : [])].map(([name, value]) => `    ${name}=${literal(value)},`),
    ")",
    `print(response.${result})`,
  ];
}

/** Ollama's own client would drop a grammar, and most of a tool's schema. */
function withHttpx(url, body, key) {
  return [
    "import httpx",
    "",
    "response = httpx.post(",
    `    ${literal(url)},`,
    ...(key ? [`    headers={"Authorization": "Bearer " + ${key}},`] : []),
    `    json=${literal(body)},`,
    "    timeout=None,",
    ")",
    "print(response.json())",
  ];
}

/** JSON is Python, but for three words. */
function literal(value) {
  const text = JSON.stringify(value, null, 4).replace(/"[^"\\]*(?:\\.[^"\\]*)*"|true|false|null/g, (word) => CONSTANTS[word] ?? word);
  return text.replaceAll("\n", "\n    ");
}
